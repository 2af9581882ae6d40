//! A `bartizan-proxy` that serves a file, in a folder of its own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use bartizan_abi::identity::Identity;
use bartizan_fakes::device::{self, Running, Simulated};
use bartizan_process::cleanup::Group;
use bartizan_process::command;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

/// The longest wait for anything.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Tries until `attempt` gives a value.
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < TIMEOUT {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        thread::sleep(Duration::from_millis(10));
    }
    bail!("{TIMEOUT:?} passed while waiting for {what}")
}

/// The proxy. It ends when this is dropped, and a failing test shows its log.
pub struct Proxy {
    program: PathBuf,
    /// Where it takes heartbeats.
    pub address: SocketAddr,
    /// Where its administration listens.
    pub admin: SocketAddr,
    process: Option<(Child, thread::JoinHandle<()>)>,
    log: Arc<Mutex<Vec<String>>>,
    /// How many lines [`Self::expect`] has passed.
    read: usize,
    group: Group,
}

impl Proxy {
    /// One that is not running yet. Its folder has `a.reference` and `b.reference`, for simulated
    /// devices whose kernels are 1 and 2.
    pub fn new() -> Result<Self> {
        Self::of(crate::binary("bartizan-proxy", "bartizan-proxy")?)
    }

    /// Likewise, with another build of the `program`.
    pub fn of(program: PathBuf) -> Result<Self> {
        let group = Group::new()?;
        let nowhere = SocketAddr::from(([127, 0, 0, 1], 0));
        for (name, kernel) in [("a.reference", 1), ("b.reference", 2)] {
            fs::write(
                group.folder().join(name),
                device::reference(kernel).encode(),
            )?;
        }
        Ok(Self {
            program,
            address: nowhere,
            admin: nowhere,
            process: None,
            log: Arc::default(),
            read: 0,
            group,
        })
    }

    /// Where its files are.
    pub fn folder(&self) -> &Path {
        self.group.folder()
    }

    /// Makes `NAME.key`.
    pub fn provision(&self, name: &str) -> Result<Identity> {
        device::provision(&self.folder().join(format!("{name}.key")))
    }

    /// Writes its file: `text`, after the lines that every test needs.
    pub fn configure(&self, text: &str) -> Result<()> {
        let common = "version = 1\nstate = 'state/db'\ntoken = 'token'\nlisten = '127.0.0.1:0'\nadmin = '127.0.0.1:0'";
        Ok(fs::write(
            self.folder().join("proxy.toml"),
            format!("{common}\n{text}"),
        )?)
    }

    /// Starts it, after killing any that is running.
    pub fn start(&mut self) -> Result<()> {
        self.kill();
        let (output, writer) = std::io::pipe()?;
        let mut serve = Command::new(&self.program);
        if crate::namespace::is_inside() {
            // Just what its unit allows. The kernel verifies a program more strictly then.
            serve = Command::new("setpriv");
            serve
                .arg("--bounding-set=-all,+bpf,+net_admin,+net_raw")
                .arg(&self.program);
        }
        serve
            .current_dir(self.folder())
            .args(["serve", "--config", "proxy.toml"])
            .stdin(Stdio::null());
        let child = self
            .group
            .spawn(serve.stdout(writer.try_clone()?).stderr(writer))?;
        let log = self.log.clone();
        let keep = move |line| log.lock().expect("no holder panics").push(line);
        self.process = Some((
            child,
            thread::spawn(move || {
                BufReader::new(output)
                    .lines()
                    .map_while(Result::ok)
                    .for_each(keep)
            }),
        ));
        drop(serve);
        let mut address = |label| -> Result<SocketAddr> {
            let line = self.expect(label)?;
            Ok(line
                .split(label)
                .nth(1)
                .and_then(|rest| rest.split(['/', '"']).next())
                .unwrap_or_default()
                .parse()?)
        };
        (self.address, self.admin) = (address("listening on ")?, address("http://")?);
        Ok(())
    }

    /// Kills it, giving it no chance to tidy up.
    pub fn kill(&mut self) {
        if let Some((mut child, reader)) = self.process.take() {
            // These fail only if it has ended already.
            let _ = child.kill();
            let _ = child.wait();
            // A panic here, while a failing test drops its proxy, would abort every other test.
            let _ = reader.join();
        }
        self.read = self.log().len();
    }

    /// Stops it with `signal`, and waits until it has ended and its log is whole.
    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        let (mut child, reader) = self.process.take().context("it is not running")?;
        let status = child.wait()?;
        reader.join().expect("it only keeps lines");
        Ok(status)
    }

    /// Its process ID.
    pub fn id(&self) -> Result<u32> {
        Ok(self.process.as_ref().context("it is not running")?.0.id())
    }

    /// The most memory that it has had, in bytes.
    pub fn peak_memory(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id()?))?;
        let peak = status.split_once("VmHWM:");
        let peak = peak.and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(peak.context("no peak memory")?.parse::<u64>()? << 10)
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.id()?.cast_signed()), signal)?)
    }

    /// Connects a healthy boot of release A.
    pub fn boot(&self, identity: &Identity) -> Result<Running> {
        Running::connect(Simulated::boot(identity, 1)?, self.address)
    }

    /// Every line so far.
    pub fn log(&self) -> Vec<String> {
        self.log.lock().expect("no holder panics").clone()
    }

    /// How many lines have `text` in them, of those that [`Self::expect`] has yet to pass.
    pub fn count_unread(&self, text: &str) -> usize {
        let log = self.log.lock().expect("no holder panics");
        let unread = log[self.read..].iter();
        unread.filter(|line| line.contains(text)).count()
    }

    /// Waits for a line with `text` in it, later than the one that this last returned.
    pub fn expect(&mut self, text: &str) -> Result<String> {
        let (place, line) = eventually(&format!("the proxy to log {text:?}"), || {
            let has_ended = self
                .process
                .as_ref()
                .is_none_or(|(_, reader)| reader.is_finished());
            let log = self.log.lock().expect("no holder panics");
            let found = (self.read..)
                .zip(&log[self.read..])
                .find(|(_, line)| line.contains(text));
            if found.is_none() && has_ended {
                bail!("the proxy has ended: {:?}", log.last())
            } else {
                Ok(found.map(|(place, line)| (place, line.clone())))
            }
        })?;
        self.read = place + 1;
        Ok(line)
    }

    /// Runs an operator's command, whose words spaces separate.
    pub fn run(&self, words: &str) -> Result<String> {
        let mut command = Command::new(&self.program);
        command.current_dir(self.folder()).args(words.split(' '));
        command::output(
            command
                .env("BARTIZAN_ADMIN", self.admin.to_string())
                .env("BARTIZAN_TOKEN_FILE", "token"),
        )
    }

    /// Its token.
    pub fn token(&self) -> Result<String> {
        let line = fs::read_to_string(self.folder().join("token"))?;
        Ok(line.trim().to_owned())
    }

    /// The header that gives its token.
    pub fn bearer(&self) -> Result<String> {
        Ok(format!("Authorization: Bearer {}\r\n", self.token()?))
    }

    /// As [`Self::run`], with `--json`.
    pub fn json(&self, words: &str) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.run(&format!("{words} --json"))?,
        )?)
    }

    /// Sends a request, given by its first words and any headers, and returns the status and the body.
    pub fn http(&self, request: &str, headers: &str) -> Result<(u16, String)> {
        http(self.admin, request, headers)
    }

    /// Makes a named token with `token create NAME OPTIONS`, puts it in `NAME.token`, and returns it.
    pub fn create_token(&self, name: &str, options: &str) -> Result<String> {
        let line = self.run(format!("token create {name} {options}").trim_end())?;
        let path = self.folder().join(format!("{name}.token"));
        fs::write(&path, &line)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        Ok(line.trim().to_owned())
    }
}

/// As [`Proxy::http`], to any `server`.
pub fn http(server: SocketAddr, request: &str, headers: &str) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(server)?;
    let mut answer = String::new();
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    stream.read_to_string(&mut answer)?;
    let (head, body) = answer.split_once("\r\n\r\n").context("that is not HTTP")?;
    Ok((
        head.split(' ').nth(1).unwrap_or_default().parse()?,
        body.to_owned(),
    ))
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        if std::thread::current().name() != Some("main") {
            // The test runner shows this only if the test fails.
            println!("{}", log[log.len().saturating_sub(200)..].join("\n"));
        }
    }
}
