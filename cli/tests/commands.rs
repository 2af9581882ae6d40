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
    folder.write("my.img", "the last good image");
    folder.assert_refuses("pack my.toml --firmware absent", &["absent does not exist"]);
    folder.assert_refuses("pack my.toml --firmware .", &["qemu-virt-gicv2"]);
    folder.write("qemu-virt-gicv2", "not a program");
    folder.assert_refuses("pack my.toml --firmware .", &["hypervisor"]);
    assert_eq!(folder.read("my.img"), "the last good image");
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
