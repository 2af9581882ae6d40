//! The API, the metrics, and what a device can make them say.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::Result;
use bartizan_abi::detail::Detail;
use bartizan_fakes::device::Simulated;
use bartizan_harness::proxy::TIMEOUT;
use bartizan_process::command;
use nix::sys::signal::Signal;

use crate::storage::database;
use crate::webhooks::{take_post, webhook};
use crate::{admitted, assert_stands};

/// Markup, a terminal's escapes, and a line that poses as the log's.
pub const HOSTILE: &str =
    "<script>document.title='taken'</script><img src=x>\x1B[2J\u{9B}\npump: admitted";

#[test]
fn every_change_takes_the_token_even_where_reading_does_not() -> Result<()> {
    let (proxy, _, _device) = admitted("private = false\n", "")?;
    let right = proxy.bearer()?;
    let wrong = proxy.bearer()?.replace("\r\n", "0\r\n");
    for route in ["release", "quarantine", "maintenance", "evidence"]
        .map(|action| format!("devices/pump/{action}"))
        .into_iter()
        .chain(["reload".into()])
    {
        for header in ["", &wrong, "Authorization: Bearer \r\n"] {
            assert_eq!(proxy.http(&format!("POST /api/v1/{route}"), header)?.0, 401);
        }
    }
    assert_stands(&proxy, "pump", "admitted", true);
    for (request, header, status) in [
        ("GET /api/v1/devices", "Host: localhost:1\r\n", 200),
        ("GET /api/v1/devices", "Host: rebound.example\r\n", 401),
        ("GET /api/v1/devices/fan", "", 404),
        ("GET /api/v1/events?limit=x", "", 400),
        ("GET /api/v1/devices/pump/quarantine", "", 404),
        ("POST /api/v1/devices/pump/evidence", &right, 400),
        ("POST /api/v1/devices/pump/quarantine", &right, 200),
    ] {
        assert_eq!(proxy.http(request, header)?.0, status, "{request}");
    }
    Ok(())
}

#[test]
fn reading_takes_the_token_by_default() -> Result<()> {
    for top in ["", "private = true\n"] {
        let (proxy, _, _device) = admitted(top, "")?;
        for path in [
            "",
            "metrics",
            "devices/pump",
            "api/v1/devices",
            "api/v1/devices/pump/report",
            "api/v1/events",
        ] {
            let request = format!("GET /{path}");
            assert_eq!(proxy.http(&request, "")?.0, 401, "{request}");
            assert_eq!(proxy.http(&request, &proxy.bearer()?)?.0, 200, "{request}");
        }
        assert_stands(&proxy, "pump", "admitted", true);
        assert!(!proxy.log().concat().contains(&proxy.token()?));
        let error = proxy
            .run("status --token-file=absent")
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("the token in absent") && error.contains("such as root"),
            "{error}"
        );
    }
    Ok(())
}

#[test]
fn an_empty_token_file_gets_a_token_and_a_short_one_is_refused() -> Result<()> {
    let (mut proxy, _, _device) = admitted("", "")?;
    let file = proxy.folder().join("token");
    fs::write(&file, "")?;
    proxy.start()?;
    assert_eq!(proxy.http("GET /", "Authorization: Bearer \r\n")?.0, 401);
    assert_eq!(proxy.http("GET /", &proxy.bearer()?)?.0, 200);

    fs::write(&file, "short")?;
    let error = proxy.start().unwrap_err().to_string();
    assert!(error.contains("16 characters or more"), "{error}");
    assert_eq!(proxy.token()?, "short");
    Ok(())
}

#[test]
fn no_crowd_of_strangers_or_readers_displaces_an_order() -> Result<()> {
    let (proxy, _, _device) = admitted("", "")?;
    let bearer = proxy.bearer()?;
    // The proxy asks for the body once it has accepted the head, and then waits for it.
    let stall = |request: &str| -> Result<TcpStream> {
        let mut stream = TcpStream::connect(proxy.admin)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let headers = format!("{bearer}Content-Length: 2\r\nExpect: 100-continue\r\n");
        stream.write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n").as_bytes())?;
        stream.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()])?;
        Ok(stream)
    };
    let mut order = stall("POST /api/v1/devices/pump/quarantine")?;
    let mut strangers = Vec::new();
    let mut readers = Vec::new();
    for _ in 0..70 {
        strangers.push(TcpStream::connect(proxy.admin)?);
        readers.push(stall("GET /metrics")?);
    }
    assert_eq!(readers[0].read(&mut [0])?, 0, "the oldest has made room");

    order.write_all(b"{}")?;
    assert!(std::io::read_to_string(order)?.starts_with("HTTP/1.1 200"));
    assert_stands(&proxy, "pump", "quarantined", false);
    Ok(())
}

#[test]
fn slow_readers_of_long_answers_cost_little_memory_and_hold_up_no_order() -> Result<()> {
    let (mut proxy, _, _device) = admitted("", "")?;
    proxy.stop(Signal::SIGTERM)?;
    // 20 MB of events, which is far more than a socket takes in.
    rusqlite::Connection::open(database(&proxy))?.execute_batch(
        "WITH RECURSIVE counter(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM counter WHERE n < 10000)
        INSERT INTO events (time, kind, message) SELECT '2026-01-01T00:00:00Z', 'notice', hex(zeroblob(1000)) FROM counter",
    )?;
    proxy.start()?;
    let before = proxy.peak_memory()? >> 20;
    let mut readers = Vec::new();
    for request in ["GET /api/v1/events?limit=10000"; 8]
        .into_iter()
        .chain(["POST /api/v1/backup"])
    {
        let mut reader = TcpStream::connect(proxy.admin)?;
        reader.set_read_timeout(Some(TIMEOUT))?;
        reader.write_all(format!("{request} HTTP/1.0\r\n{}\r\n", proxy.bearer()?).as_bytes())?;
        reader.read_exact(&mut [0; 1000])?;
        readers.push(reader);
    }
    proxy.run("quarantine pump")?;
    assert!(std::io::read_to_string(&readers[0])?.len() > 20_000_000);
    let growth = (proxy.peak_memory()? >> 20) - before;
    assert!(growth < 40, "{growth} MiB");
    assert!(proxy.stop(Signal::SIGTERM)?.success());
    Ok(())
}

#[test]
fn evidence_that_is_sent_in_pieces_verifies() -> Result<()> {
    let (proxy, _, _device) = admitted("", "")?;
    let mut attest = std::process::Command::new(bartizan_harness::binary("bartizan", "bartizan")?);
    attest.current_dir(proxy.folder());
    attest.args([
        "attest",
        "--reference=a.reference",
        "--device=pump",
        "--token-file=token",
    ]);
    attest.arg(format!("--admin={}", proxy.admin));
    // More than can be held at once, so each has to give back its turn.
    for _ in 0..5 {
        command::output(&mut attest)?;
    }
    Ok(())
}

#[test]
fn each_change_of_state_reaches_the_webhook_and_the_metrics() -> Result<()> {
    let (receiver, key) = webhook()?;
    let (mut proxy, _, device) = admitted(&key, "")?;
    // The receiver has not answered yet, and that holds up nothing.
    device.send(Simulated::tamper)?;
    proxy.expect("quarantined")?;
    let mut kinds = Vec::new();
    while kinds.last().is_none_or(|kind| kind != "quarantined") {
        kinds.push(take_post(&receiver, if kinds.is_empty() { 503 } else { 204 })?["kind"].clone());
    }
    assert_eq!(kinds[0], kinds[1], "a refused post is tried again");
    kinds.dedup();
    assert_eq!(kinds, ["waiting", "admitted", "quarantined"]);

    let (_, metrics) = proxy.http("GET /metrics", &proxy.bearer()?)?;
    for line in [
        r#"bartizan_devices{state="quarantined"} 1"#,
        r#"bartizan_gate_open{device="pump"} 0"#,
        "# TYPE bartizan_heartbeats_total counter",
    ] {
        assert!(metrics.lines().any(|other| other == line), "{metrics}");
    }
    Ok(())
}

#[test]
fn text_from_a_device_stays_text_in_a_log_and_a_terminal() -> Result<()> {
    let (mut proxy, _, device) = admitted("", "")?;
    device.send(|device| {
        device.state.console = HOSTILE.into();
        device.state.status.detail = Detail::new(HOSTILE);
        device.tamper()
    })?;
    proxy.expect("quarantined")?;
    for text in [
        proxy.log().join("\n"),
        proxy.run("report pump")?,
        proxy.run("events")?,
        proxy.run("report pump --json")?,
    ] {
        assert!(
            text.contains("[2J") && text.chars().all(|c| c == '\n' || !c.is_control()),
            "{text}"
        );
    }
    assert_eq!(
        proxy
            .log()
            .iter()
            .filter(|line| *line == "pump: admitted")
            .count(),
        1
    );
    Ok(())
}
