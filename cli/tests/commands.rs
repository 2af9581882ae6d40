//! The `bartizan` program, in the cases that end before QEMU starts.

use std::fs;
use std::process::{Command, Output};

use tempfile::TempDir;

const LINUX: &str = r#"
board = "qemu-virt"

[domain.linux]
role = "base"
kernel = "debian:6.1"
memory = "512MiB"
cores = [0, 1]
"#;

const BARE: &str = r#"
board = "qemu-virt"

[domain.app]
kernel = "app.bin"
memory = "4MiB"
cores = [0]
"#;

/// A user's folder, on a machine with no programs to build or fetch with.
struct Folder(TempDir);

impl Folder {
    fn with(system: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("my.toml", system);
        folder.write("app.bin", "code");
        folder
    }

    fn write(&self, name: &str, contents: &str) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn bartizan(&self, arguments: &str) -> Output {
        Command::new(env!("CARGO_BIN_EXE_bartizan"))
            .args(arguments.split(' '))
            .current_dir(self.0.path())
            .env_clear()
            .env("PATH", self.0.path())
            .env("BARTIZAN_CACHE", "cache")
            .output()
            .unwrap()
    }

    #[track_caller]
    fn assert_refuses(&self, arguments: &str, words: &[&str]) {
        let output = self.bartizan(arguments);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{message}");
        assert!(output.stdout.is_empty());
        for word in words.iter().chain(&["error: "]) {
            assert!(message.contains(word), "no {word:?} in: {message}");
        }
    }
}

#[test]
fn check_builds_and_fetches_nothing() {
    let folder = Folder::with(LINUX);
    let output = folder.bartizan("check my.toml");
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8(output.stdout).unwrap().contains("linux"));
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 2);
}

#[test]
fn every_command_points_at_a_mistake_in_the_system_file() {
    let folder = Folder::with(&LINUX.replace("memory", "memroy"));
    for command in ["check", "pack", "run"] {
        folder.assert_refuses(&format!("{command} my.toml"), &["my.toml:7", "memroy"]);
        folder.assert_refuses(&format!("{command} absent.toml"), &["absent.toml"]);
    }
}

#[test]
fn pack_never_overwrites_its_input() {
    let folder = Folder::with(BARE);
    folder.assert_refuses("pack my.toml -o ./my.toml", &["overwrite"]);
    assert_eq!(folder.read("my.toml"), BARE);
}

#[test]
fn bad_firmware_is_named_and_the_last_image_is_kept() {
    let folder = Folder::with(BARE);
    let image = format!("{:64}BARTIZAN", "the last good image");
    folder.write("my.img", &image);
    folder.assert_refuses("pack my.toml --firmware absent", &["absent does not exist"]);
    folder.assert_refuses("pack my.toml --firmware .", &["qemu-virt-gicv2"]);
    folder.write("qemu-virt-gicv2", "not a program");
    folder.assert_refuses("pack my.toml --firmware .", &["hypervisor"]);
    assert_eq!(folder.read("my.img"), image);
}

#[test]
fn without_apt_the_error_says_what_to_install_and_which_flag_to_pass() {
    let folder = Folder::with(BARE);
    folder.assert_refuses("run my.toml", &["brew install qemu", "--qemu"]);
}

#[test]
fn a_program_that_is_not_qemu_is_refused() {
    let folder = Folder::with(BARE);
    folder.assert_refuses("run my.toml --qemu /bin/echo", &["/bin/echo is not QEMU"]);
    folder.assert_refuses("run my.toml --qemu ./absent", &["cannot run ./absent"]);
}

#[test]
fn exec_is_refused_where_no_shell_could_run_it() {
    Folder::with(BARE).assert_refuses("run my.toml --exec true", &["--exec", "Linux"]);
}

#[test]
fn init_writes_a_system_that_is_accepted_with_every_suggestion_taken_too() {
    for board in ["qemu-virt", "raspi4"] {
        let folder = Folder::with("");
        let succeeds = |command: &str| {
            let output = folder.bartizan(command);
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        succeeds(&format!("init --board {board}"));
        assert!(succeeds("check").starts_with(board));
        let is_locked_down = folder
            .read("bartizan.toml")
            .contains("\ncmdline = \"lockdown=");
        assert_eq!(is_locked_down, board == "raspi4");
        let all = folder.read("bartizan.toml").replace("\n#: ", "\n");
        folder.write("bartizan.toml", &all);
        folder.write("initrd.img", "an archive");
        folder.write("root.sha256", &format!("{}  /bin/sh\n", "1".repeat(64)));
        succeeds("key new keys");
        let summary = succeeds("check");
        for part in ["domain rtos", "channel app", "measured in linux", "release"] {
            assert!(summary.contains(part), "{summary}");
        }
        folder.assert_refuses("init", &["bartizan.toml", "exists"]);
        assert_eq!(folder.read("bartizan.toml"), all);
    }
}

#[test]
fn completions_know_the_commands_and_every_example_in_the_help_is_one() {
    let folder = Folder::with("");
    let printed = |command: &str| String::from_utf8(folder.bartizan(command).stdout).unwrap();
    for shell in ["bash", "zsh", "fish"] {
        assert!(printed(&format!("completions {shell}")).contains("install-agent"));
    }
    let help = printed("--help");
    let examples = help
        .lines()
        .filter_map(|line| line.strip_prefix("  bartizan "));
    let examples = Vec::from_iter(examples.filter_map(|line| line.split("  ").next()));
    assert!(examples.len() > 3, "{help}");
    for example in examples {
        assert_ne!(folder.bartizan(example).status.code(), Some(2), "{example}");
    }
}

#[test]
fn the_agent_is_installed_again_and_again_but_never_through_a_link_out_of_the_root() {
    let folder = Folder::with("");
    let path = |name: &str| folder.0.path().join(name);
    folder.write("bartizan-agent", "the agent");
    let install = "install-agent root --firmware .";
    folder.assert_refuses(install, &["not a root file system"]);
    for name in ["root/etc", "root/usr", "host"] {
        fs::create_dir_all(path(name)).unwrap();
    }
    std::os::unix::fs::symlink(path("host"), path("root/etc/systemd")).unwrap();
    folder.assert_refuses(install, &["leads out of the root"]);
    assert_eq!(fs::read_dir(path("host")).unwrap().count(), 0);

    fs::remove_file(path("root/etc/systemd")).unwrap();
    for _ in 0..2 {
        assert!(folder.bartizan(install).status.success());
    }
    assert_eq!(folder.read("root/usr/sbin/bartizan-agent"), "the agent");
    let unit = "root/etc/systemd/system/multi-user.target.wants/bartizan-relay.service";
    assert!(folder.read(unit).contains("bartizan-agent relay"));
}
