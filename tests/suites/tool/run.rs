//! `bartizan run`, started as a user or a script would start it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use bartizan_harness::{INTERLEAVED, LONG_PROXY_TIMEOUTS, NO_CIPHER_TESTS, Result, Turn, binary};
use bartizan_process::cleanup::Group;
use bartizan_workspace as workspace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::pty::{self, OpenptFlags};

/// A run of a system, with its output in files and a temporary folder of its own.
struct Run {
    tool: Child,
    group: Group,
    _turn: Turn,
}

impl Run {
    fn start(arguments: &[&str], stdin: impl Into<Stdio>) -> Result<Self> {
        let sample = workspace::root().join("boards/qemu-virt/system.toml");
        Self::start_system(&sample, arguments, stdin)
    }

    fn start_system(system: &Path, arguments: &[&str], stdin: impl Into<Stdio>) -> Result<Self> {
        let mut tool = Command::new(binary("bartizan", "bartizan")?);
        let turn = Turn::wait_interleaved();
        let group = Group::new()?;
        let path = |name| group.folder().join(name);
        fs::create_dir(path("tmp"))?;
        // A copy, so that no lock file outlasts the test.
        fs::copy(system, path("system.toml"))?;
        tool.current_dir(group.folder());
        tool.args(["run", "system.toml"]);
        tool.args(LONG_PROXY_TIMEOUTS);
        tool.args(arguments);
        if !arguments.contains(&"--") {
            tool.arg("--");
        }
        tool.args(INTERLEAVED)
            .env("TMPDIR", path("tmp"))
            .stdin(stdin);
        tool.stdout(File::create(path("stdout"))?);
        tool.stderr(File::create(path("stderr"))?);
        Ok(Self {
            tool: group.spawn(&mut tool)?,
            group,
            _turn: turn,
        })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.group.folder().join(name)
    }

    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(stream)).unwrap()).into_owned()
    }

    /// The first run of all may have to build the firmware, hence the long deadline.
    fn until<T>(&mut self, what: &str, found: impl Fn(&mut Self) -> Option<T>) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(600) {
            if let Some(value) = found(self) {
                return Ok(value);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        bail!("timed out waiting for {what}")
    }

    fn wait_for(&mut self, text: &str) -> Result<()> {
        self.until(text, |run| {
            let ended = run.tool.try_wait().unwrap().is_some();
            let found = run.read("stdout").contains(text);
            (found || ended).then_some(found.then_some(()))
        })?
        .with_context(|| format!("the run ended before {text:?}"))
    }

    fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        self.until("the run to end", |run| run.tool.try_wait().unwrap())
    }

    fn processes(&self) -> String {
        bartizan_harness::processes_using(&self.path("tmp"))
            .unwrap()
            .join("\n")
    }

    /// Waits for a failure, and returns the error.
    fn error(&mut self) -> Result<String> {
        assert_eq!(self.wait_for_exit()?.code(), Some(1));
        assert!(self.left_nothing());
        let stderr = self.read("stderr");
        let (_, error) = stderr.rsplit_once("error: ").context("no error")?;
        Ok(error.to_owned())
    }

    fn left_nothing(&self) -> bool {
        self.processes().is_empty() && fs::read_dir(self.path("tmp")).unwrap().count() == 0
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        println!("{}\n{}", self.read("stderr"), self.read("stdout"));
    }
}

/// A pseudo-terminal.
struct Terminal {
    keyboard: File,
    device: File,
}

impl Terminal {
    fn open() -> Result<Self> {
        let keyboard = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
        pty::grantpt(&keyboard)?;
        pty::unlockpt(&keyboard)?;
        let name = pty::ptsname(&keyboard, Vec::new())?.into_string()?;
        Ok(Self {
            keyboard: keyboard.into(),
            device: File::options().read(true).write(true).open(name)?,
        })
    }

    fn settings(&self) -> Vec<u8> {
        let device = self.device.try_clone().unwrap();
        let output = Command::new("stty").arg("-g").stdin(device).output();
        output.unwrap().stdout
    }
}

#[test]
fn exec_gives_a_script_the_commands_output_and_status() -> Result<()> {
    let script = "ping -c 1 -w 60 10.0.2.2 >/dev/null && nproc; printf 'no newline'; exit 42";
    let mut run = Run::start(&["--exec", script], Stdio::null())?;
    assert_eq!(run.wait_for_exit()?.code(), Some(42));
    assert_eq!(run.read("stdout"), "2\nno newline");
    assert!(run.read("stderr").contains("[proxy] admitted"));
    assert!(run.left_nothing());
    Ok(())
}

#[test]
#[ignore = "slow"]
fn exec_fails_if_the_system_stops_before_the_command_ends() -> Result<()> {
    let mut run = Run::start(&["--exec", "poweroff -f"], Stdio::null())?;
    assert_eq!(run.wait_for_exit()?.code(), Some(1));
    assert!(run.read("stderr").contains("before the command ended"));
    Ok(())
}

#[test]
fn qemus_own_complaint_is_shown_and_fails_the_run() -> Result<()> {
    let mut run = Run::start(&["--", "-no-such-option"], Stdio::null())?;
    assert_eq!(run.wait_for_exit()?.code(), Some(1));
    let complaint = "-no-such-option: invalid option";
    assert!(run.read("stderr").contains(complaint));
    assert!(run.left_nothing());
    Ok(())
}

#[test]
fn a_last_domain_that_stops_on_a_fault_fails_the_run() -> Result<()> {
    // `mov x0, #0` and `ldr x0, [x0]`.
    let kernel = tempfile::NamedTempFile::new()?;
    fs::write(
        &kernel,
        [0xD280_0000_u32, 0xF940_0000]
            .map(u32::to_le_bytes)
            .concat(),
    )?;
    let system = tempfile::NamedTempFile::new()?;
    let text = format!(
        "board = 'qemu-virt'\n[domain.rtos]\nkernel = {:?}\nmemory = '2MiB'\ncores = [0]",
        kernel.path()
    );
    fs::write(&system, text)?;
    let error = Run::start_system(system.path(), &[], Stdio::null())?.error()?;
    assert!(
        error.starts_with("`rtos` has stopped: fault in rtos on core 0"),
        "{error}"
    );
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_linux_that_panics_at_every_boot_ends_the_run_with_its_own_words() -> Result<()> {
    let system = tempfile::NamedTempFile::new()?;
    let write = |keys: &str| {
        let text = format!(
            "board = 'qemu-virt'
             [domain.linux]
             role = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\ncores = [0]\n{keys}"
        );
        fs::write(&system, text)
    };
    let panic = "Kernel panic - not syncing";

    write(&format!(
        "initramfs = false\ncmdline = 'root=/dev/none {NO_CIPHER_TESTS}'"
    ))?;
    let error = Run::start_system(system.path(), &[], Stdio::null())?.error()?;
    let expected =
        format!("`linux` has crashed in 3 boots in a row: {panic}: VFS: Unable to mount");
    assert!(error.starts_with(&expected), "{error}");

    write(&format!("cmdline = '{NO_CIPHER_TESTS}'"))?;
    let arguments = ["--exec", "echo c > /proc/sysrq-trigger"];
    let error = Run::start_system(system.path(), &arguments, Stdio::null())?.error()?;
    assert_eq!(
        error,
        format!("`linux` has crashed: {panic}: sysrq triggered crash\n")
    );
    Ok(())
}

/// The token is in the link that `run` prints, and in no line of the proxy's.
fn assert_link_opens_the_page(output: &str) -> Result<()> {
    let link = output.split("open http://").nth(1);
    let link = link.and_then(|rest| rest.split_whitespace().next()?.split_once("/#token="));
    let (address, token) = link.context("there is no link")?;
    assert_eq!(output.matches(token).count(), 1);
    let mut page = std::net::TcpStream::connect(address)?;
    write!(
        page,
        "GET / HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n"
    )?;
    assert!(std::io::read_to_string(page)?.contains("<title>Fleet"));
    Ok(())
}

#[test]
fn a_proxy_that_cannot_start_or_dies_fails_the_run() -> Result<()> {
    let error = Run::start(&["--proxy=--admin=127.0.0.1:7500"], Stdio::null())?.error()?;
    let expected = "the proxy has failed: the argument '--admin <IP:PORT>' cannot be used multiple";
    assert!(error.starts_with(expected), "{error}");

    let mut run = Run::start(&[], Stdio::null())?;
    run.wait_for("[proxy] waiting")?;
    assert_link_opens_the_page(&run.read("stdout"))?;
    let mut children = Command::new("pgrep");
    children.args([
        "-P",
        &run.tool.id().to_string(),
        "-f",
        "bartizan-proxy serve",
    ]);
    let proxy = bartizan_process::command::output(&mut children)?
        .trim()
        .parse()?;
    kill(Pid::from_raw(proxy), Signal::SIGKILL)?;
    assert_eq!(run.error()?, "the proxy has died (signal: 9 (SIGKILL))\n");
    Ok(())
}

#[test]
fn piped_input_reaches_the_shell_and_powering_off_ends_the_run() -> Result<()> {
    let mut run = Run::start(&[], Stdio::piped())?;
    let mut input = run.tool.stdin.take().unwrap();
    input.write_all(b"echo $((6 * 7))nd\npoweroff -f\n")?;
    drop(input);
    assert!(run.wait_for_exit()?.success());
    assert!(run.read("stdout").contains("42nd"));
    assert!(run.left_nothing());
    Ok(())
}

#[test]
fn gdb_stops_in_the_hypervisor_by_name_and_shows_its_source() -> Result<()> {
    let mut run = Run::start(&["--gdb"], Stdio::piped())?;
    let mut input = run.tool.stdin.take().unwrap();
    input.write_all(b"break bartizan_other_core\ncontinue\nbacktrace\n")?;
    run.wait_for("[hv] Bartizan")?;
    run.wait_for("#0 ")?;
    drop(input);
    assert!(run.wait_for_exit()?.success());
    assert!(run.read("stdout").contains(" at hypervisor/src/"));
    assert!(run.left_nothing());
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_terminal_types_into_linux_and_is_restored_on_quitting() -> Result<()> {
    let mut terminal = Terminal::open()?;
    let before = terminal.settings();
    let mut run = Run::start(&[], terminal.device.try_clone()?)?;
    run.wait_for("linux# ")?;
    let keyboard = &mut terminal.keyboard;
    keyboard.write_all(b"(trap 'echo got$((1 + 1)); exit' INT; echo up$((0)); read x)\r")?;
    run.wait_for("up0")?;
    keyboard.write_all(b"\x03")?;
    run.wait_for("got2")?;
    keyboard.write_all(b"\x01x")?;
    assert!(run.wait_for_exit()?.success());
    assert_eq!(terminal.settings(), before);
    assert!(run.left_nothing());
    Ok(())
}

#[test]
fn a_killed_run_leaves_no_process_no_key_and_no_raw_terminal() -> Result<()> {
    let terminal = Terminal::open()?;
    let before = terminal.settings();
    let mut run = Run::start(&[], terminal.device.try_clone()?)?;
    run.wait_for("[hv] ")?;
    let processes = run.processes();
    assert!(processes.contains("qemu-system") && processes.contains("bartizan-proxy serve"));
    assert_ne!(terminal.settings(), before);

    run.tool.kill()?;
    run.until("everything to be cleared away", |run| {
        (run.left_nothing() && terminal.settings() == before).then_some(())
    })
}
