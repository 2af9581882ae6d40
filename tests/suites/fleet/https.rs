//! Administration from another host: it takes TLS, and a token never crosses a network in clear.

use std::fs::{self, Permissions};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use bartizan_harness::proxy::{Proxy, http};
use bartizan_harness::{namespace, openssl};

use crate::{DEFAULTS, assert_stands, entry};

/// A proxy with the device `pump` that is to serve TLS at the IP `address`, with a certificate from
/// the authority `ca.pem`. Its file has these further lines at the `top`.
pub fn secured(address: &str, top: &str) -> Result<Proxy> {
    let proxy = Proxy::new()?;
    openssl::authority(proxy.folder(), "ca")?;
    openssl::certificate(proxy.folder(), "server", address, "ca")?;
    proxy.provision("pump")?;
    proxy.configure(&format!(
        "{top}[https]\nlisten = '{address}:0'\ncertificate = 'server.pem'\nkey = 'server.key'\n{DEFAULTS}{}",
        entry("pump")
    ))?;
    Ok(proxy)
}

/// Starts it, and returns where it serves TLS.
pub fn start(proxy: &mut Proxy) -> Result<SocketAddr> {
    proxy.start()?;
    let line = proxy.expect("https://")?;
    Ok(line.split('/').nth(2).unwrap_or_default().parse()?)
}

#[test]
fn the_api_and_the_page_are_served_over_tls_and_only_with_a_token() -> Result<()> {
    let mut proxy = secured("127.0.0.1", "private = false\n")?;
    let address = start(&mut proxy)?;
    let remote = format!("--admin=https://{address} --ca-file=ca.pem");
    assert!(proxy.run(&format!("status {remote}"))?.contains("pump"));
    proxy.run(&format!("quarantine pump {remote}"))?;
    assert_stands(&proxy, "pump", "quarantined", false);
    assert_eq!(
        proxy.json(&format!("backup saved {remote}"))?["quarantined"],
        1
    );

    // `private = false` is for this host's users alone.
    let client = format!("s_client -quiet -verify_return_error -CAfile ca.pem -connect {address}");
    for path in ["/", "/metrics", "/api/v1/devices"] {
        for (header, status) in [(String::new(), " 401 "), (proxy.bearer()?, " 200 ")] {
            let request = format!("GET {path} HTTP/1.0\r\n{header}\r\n");
            let answer = openssl::run(proxy.folder(), &client, request.as_bytes())?;
            let answer = String::from_utf8(answer)?;
            assert!(answer.lines().next().unwrap().contains(status), "{answer}");
            assert_eq!(answer.contains("pump"), !header.is_empty(), "{answer}");
        }
    }
    let (status, advice) = http(address, "GET /api/v1/devices", &proxy.bearer()?)?;
    assert!(status == 400 && advice.contains("https://"), "{advice}");
    Ok(())
}

#[test]
fn a_client_trusts_only_the_named_certificates_and_a_reload_renews_the_proxys() -> Result<()> {
    let mut proxy = secured("127.0.0.1", "")?;
    let address = start(&mut proxy)?;
    let ask = |trust: &str| {
        proxy.run(&format!(
            "status --admin=https://{address} --ca-file={trust}"
        ))
    };
    let assert_is_distrusted = |trust| {
        let error = ask(trust).unwrap_err().to_string();
        assert!(error.contains("invalid peer certificate"), "{error}");
    };
    openssl::authority(proxy.folder(), "other")?;
    assert_is_distrusted("other.pem");

    openssl::certificate(proxy.folder(), "server", "127.0.0.2", "ca")?;
    proxy.run("reload")?;
    assert_is_distrusted("ca.pem");

    openssl::authority(proxy.folder(), "server")?;
    proxy.run("reload")?;
    ask("server.pem")?;
    assert_is_distrusted("ca.pem");

    // A renewal that has gone wrong leaves the last certificate in force.
    let key = proxy.folder().join("server.key");
    fs::copy(proxy.folder().join("other.key"), &key)?;
    let error = proxy.run("reload").unwrap_err().to_string();
    assert!(error.contains("server.key is not a usable key"), "{error}");
    fs::set_permissions(&key, Permissions::from_mode(0o644))?;
    let error = proxy.run("check proxy.toml").unwrap_err().to_string();
    assert!(error.contains("open to every user"), "{error}");
    ask("server.pem").map(drop)
}

fn off_loopback() -> Result<()> {
    const ADDRESS: &str = "192.0.2.1";
    namespace::ip(&format!("address add {ADDRESS}/32 dev lo"))?;
    let mut proxy = secured(ADDRESS, "")?;
    let file = proxy.folder().join("proxy.toml");
    let text = fs::read_to_string(&file)?;
    fs::write(
        file,
        text.replace("admin = '127.0.0.1:0'", "admin = '0.0.0.0:0'"),
    )?;
    let secure = start(&mut proxy)?;
    proxy.expect("`admin` has no TLS")?;
    assert!(proxy.admin.ip().is_loopback());
    proxy.run(&format!(
        "quarantine pump --admin=https://{secure} --ca-file=ca.pem"
    ))?;

    // Nothing listens there any more, so a client that did connect would fail in other words.
    let plain = TcpListener::bind((ADDRESS, 0))?.local_addr()?;
    for command in ["status", "release pump", "backup saved", "token list"] {
        for scheme in ["", "http://"] {
            let error = proxy.run(&format!("{command} --admin={scheme}{plain}"));
            let error = error.unwrap_err().to_string();
            assert!(error.contains("never sent in clear"), "{error}");
        }
    }
    Ok(())
}

#[test]
fn off_loopback_neither_end_speaks_in_clear() -> Result<()> {
    namespace::test(|| secured("127.0.0.1", ""), off_loopback)
}
