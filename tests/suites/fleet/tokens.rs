//! Named tokens: what each may do, what the log says of it, and its revocation.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use bartizan_harness::proxy::Proxy;
use serde_json::Value;

use crate::storage::database;
use crate::{admitted, assert_stands};

/// The status of `request`, made with `token`.
pub fn status_with(proxy: &Proxy, token: &str, request: &str) -> Result<u16> {
    Ok(proxy
        .http(request, &format!("Authorization: Bearer {token}\r\n"))?
        .0)
}

#[test]
fn a_read_only_token_reads_everything_and_changes_nothing() -> Result<()> {
    let (proxy, _, _device) = admitted("", "")?;
    let token = proxy.create_token("grafana", "--read-only")?;
    for path in [
        "",
        "devices/pump",
        "metrics",
        "api/v1/devices",
        "api/v1/events",
    ] {
        assert_eq!(status_with(&proxy, &token, &format!("GET /{path}"))?, 200);
    }
    proxy.run("backup saved --token-file=grafana.token")?;

    let actions = ["quarantine", "release", "maintenance", "update", "evidence"];
    let routes = (actions.iter())
        .flat_map(|action| [format!("devices/pump/{action}"), format!("orders/{action}")])
        .chain(
            [
                "reload",
                "ports/eth1/free",
                "tokens",
                "tokens/grafana/revoke",
            ]
            .map(Into::into),
        );
    for route in routes {
        let request = format!("POST /api/v1/{route}");
        assert_eq!(status_with(&proxy, &token, &request)?, 403, "{request}");
    }
    let error = proxy.run("quarantine --all --token-file=grafana.token");
    assert!(
        error
            .unwrap_err()
            .to_string()
            .contains("this token is read-only")
    );
    assert_stands(&proxy, "pump", "admitted", true);
    Ok(())
}

#[test]
fn only_the_proxys_own_token_manages_tokens_and_no_secret_is_kept() -> Result<()> {
    let (proxy, _, _device) = admitted("", "")?;
    let token = proxy.create_token("alice", "")?;
    for (words, cause) in [
        ("list --token-file=alice.token", "only the proxy's own"),
        (
            "create bob --token-file=alice.token",
            "only the proxy's own",
        ),
        (
            "revoke alice --token-file=alice.token",
            "only the proxy's own",
        ),
        ("create Alice", "already"),
        ("create root", "already"),
        ("create a/b", "name"),
        ("revoke bob", "there is no token"),
        ("revoke root", "remove its file"),
    ] {
        let error = proxy
            .run(&format!("token {words}"))
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
    let file = proxy.folder().join("token.named");
    assert_eq!(file.metadata()?.permissions().mode() & 0o777, 0o600);
    for text in [
        fs::read_to_string(file)?,
        proxy.run("token list")?,
        proxy.run("token list --json")?,
        proxy.run("events")?,
        proxy.log().concat(),
    ] {
        assert!(text.contains("alice") && !text.contains(&token), "{text}");
    }
    Ok(())
}

#[test]
fn a_revoked_token_is_refused_at_once_and_no_restart_or_backup_brings_it_back() -> Result<()> {
    let (mut proxy, _, _device) = admitted("", "")?;
    let alice = proxy.create_token("alice", "")?;
    let bob = proxy.create_token("bob", "")?;
    assert_eq!(status_with(&proxy, &alice, "GET /metrics")?, 200);
    proxy.run("backup saved")?;
    proxy.run("token revoke alice")?;
    let assert_is_revoked = |proxy: &Proxy| {
        for request in ["GET /metrics", "POST /api/v1/reload"] {
            assert_eq!(status_with(proxy, &alice, request)?, 401);
            assert_eq!(status_with(proxy, &bob, request)?, 200);
        }
        anyhow::Ok(())
    };
    assert_is_revoked(&proxy)?;

    proxy.kill();
    fs::rename(proxy.folder().join("saved"), database(&proxy))?;
    proxy.start()?;
    assert_is_revoked(&proxy)?;
    let successor = proxy.create_token("alice", "")?;
    assert_eq!(status_with(&proxy, &successor, "GET /metrics")?, 200);
    assert_is_revoked(&proxy)?;

    // A start without the file's tokens would lose them at the next change.
    fs::write(proxy.folder().join("token.named"), "version = 2")?;
    let error = proxy.start().unwrap_err().to_string();
    assert!(error.contains("token.named: it has version 2"), "{error}");
    Ok(())
}

#[test]
fn the_events_say_who_gave_each_order() -> Result<()> {
    let (mut proxy, _, _device) = admitted("", "")?;
    proxy.create_token("alice", "")?;
    for words in [
        "maintenance pump --for=1h",
        "quarantine --all --reason=stolen",
        "release pump --reason=found",
        "reload",
        "backup saved",
    ] {
        proxy.run(&format!("{words} --token-file=alice.token"))?;
    }
    proxy.run("token revoke alice")?;
    proxy.expect("stolen [by alice]")?;

    proxy.start()?;
    let events: Vec<Value> = serde_json::from_value(proxy.json("events")?)?;
    for (text, by) in [
        ("admitted", None),
        ("token for alice", Some("root")),
        ("maintenance window", Some("alice")),
        ("stolen", Some("alice")),
        ("found", Some("alice")),
        ("reloaded", Some("alice")),
        ("backup", Some("alice")),
        ("revoked the token of alice", Some("root")),
    ] {
        let event = events
            .iter()
            .find(|it| it["message"].to_string().contains(text));
        assert_eq!(event.expect(text)["by"].as_str(), by, "{text}");
    }
    assert!(proxy.run("events pump")?.contains("found [by alice]"));
    Ok(())
}

#[test]
fn a_read_only_token_cannot_fill_the_log_with_backups() -> Result<()> {
    let (proxy, _, _device) = admitted("", "")?;
    let token = proxy.create_token("standby", "--read-only")?;
    let backup = |token: &str| status_with(&proxy, token, "POST /api/v1/backup");
    let statuses = (0..12)
        .map(|_| backup(&token))
        .collect::<Result<Vec<_>>>()?;
    assert!(
        statuses[..8] == [200; 8] && statuses.contains(&429),
        "{statuses:?}"
    );
    assert_eq!(backup(&proxy.token()?)?, 200);
    Ok(())
}
