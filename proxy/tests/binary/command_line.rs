//! Mistakes on the command line and in the key file.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::rig::{Process, TIMEOUT, command, keyed_folder};

#[track_caller]
fn assert_refused(folder: &Path, flags: &str, cause: &str) {
    let mut command = command(folder, flags);
    let mut process = Process(
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let logged = process.0.stdout.take().unwrap().read(&mut [0]).unwrap();
    assert_eq!(logged, 0, "the proxy started");
    let error = std::io::read_to_string(process.0.stderr.take().unwrap()).unwrap();
    assert!(
        !process.0.wait().unwrap().success() && error.contains(cause),
        "{error}"
    );
}

#[test]
fn impossible_settings_are_refused_by_name() {
    let (folder, _) = keyed_folder();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for (flags, cause) in [
        (
            "--interval 3s",
            "the timeout (3s) must be longer than the interval (3s)",
        ),
        ("--interval 0s", "from 1ms to 24h"),
        ("--timeout 1000years", "from 1ms to 24h"),
        ("--timeout 3", "unit"),
        (
            &format!("--listen {}", taken.local_addr().unwrap()),
            "cannot listen on",
        ),
    ] {
        assert_refused(folder.path(), flags, cause);
    }
}

#[test]
fn an_unusable_key_file_is_refused_with_the_remedy() {
    let (folder, identity) = keyed_folder();
    let keys = folder.path().join("keys");
    fs::set_permissions(&keys, Permissions::from_mode(0o644)).unwrap();
    assert_refused(folder.path(), "", "chmod 600");
    fs::write(&keys, identity.encode()).unwrap();
    assert_refused(folder.path(), "", "the proxy takes the proxy.key");
    fs::remove_file(&keys).unwrap();
    assert_refused(folder.path(), "", "cannot use the key file keys");
}

#[test]
fn a_socket_that_never_appears_is_named_in_the_log() {
    let (folder, _) = keyed_folder();
    let mut process = Process(
        command(folder.path(), "")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let log = BufReader::new(process.0.stdout.take().unwrap());
    let (sender, complaint) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(log.lines().nth(1)));
    let line = complaint.recv_timeout(TIMEOUT).unwrap().unwrap().unwrap();
    let named = |name| line == format!("nothing listens on {name}; still trying");
    assert!(named("device") || named("uplink"), "{line}");
}

#[test]
fn a_splice_carries_both_directions_and_each_end_of_file() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bartizan-proxy"));
    command
        .arg("splice")
        .arg(server.local_addr().unwrap().port().to_string());
    let mut process = Process(
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    process
        .0
        .stdin
        .take()
        .unwrap()
        .write_all(b"question")
        .unwrap();

    let (mut client, _) = server.accept().unwrap();
    assert_eq!(std::io::read_to_string(&client).unwrap(), "question");
    client.write_all(b"answer").unwrap();
    drop(client);
    assert_eq!(
        std::io::read_to_string(process.0.stdout.take().unwrap()).unwrap(),
        "answer"
    );
}
