//! Devices that are only verified, and the verdict on which another system acts.

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_fakes::device::Simulated;
use bartizan_harness::nginx::Nginx;
use bartizan_harness::proxy::{Proxy, eventually, http};

use crate::DEFAULTS;

/// A running proxy with `pump`, whose identity this is, and `fan`. Neither has a gate.
fn ungated(keys: &str) -> Result<(Proxy, Identity)> {
    let mut proxy = Proxy::new()?;
    let pump = proxy.provision("pump")?;
    proxy.provision("fan")?;
    proxy.configure(&format!(
        "{DEFAULTS}gate = 'none'\n[device.fan]\nkeys = 'fan.key'\n[device.pump]\nkeys = 'pump.key'\n{keys}"
    ))?;
    proxy.start()?;
    Ok((proxy, pump))
}

#[test]
fn a_device_with_no_gate_says_so_wherever_its_state_is_shown() -> Result<()> {
    let (mut proxy, pump) = ungated("")?;
    let device = proxy.boot(&pump)?;
    proxy.expect("pump: admitted")?;
    device.send(Simulated::tamper)?;
    // This is also the text of the event, and so of the webhook's post.
    let line = proxy.expect("pump: quarantined")?;
    assert!(line.contains("no gate"), "{line}");

    let get = |path| anyhow::Ok(proxy.http(&format!("GET {path}"), &proxy.bearer()?)?.1);
    for text in [
        proxy.run("status")?,
        proxy.run("status pump")?,
        proxy.run("status fan")?,
        proxy.run("report pump")?,
        proxy.run("quarantine pump")?,
        get("/")?,
        get("/devices/pump")?,
    ] {
        assert!(
            text.contains("none (verified only)") && !text.contains("gate is shut"),
            "{text}"
        );
    }
    assert!(proxy.run("check proxy.toml")?.contains("no gate"));
    assert!(get("/metrics")?.contains(r#"bartizan_device_info{device="pump",gate="none""#));
    let status = proxy.json("status pump")?;
    assert!(
        status["gate"] == "none" && status["allowed"] == false && status["open"] == true,
        "{status}"
    );
    Ok(())
}

#[test]
fn nginx_serves_a_device_only_while_the_proxy_vouches_for_it() -> Result<()> {
    let (mut proxy, pump) = ungated("")?;
    let token = proxy.create_token("nginx", "--read-only")?;
    std::fs::write(proxy.folder().join("orders"), "open the valve")?;
    // A real server would take the name from a client's certificate.
    let directives = format!(
        "location / {{ auth_request /verdict; root {}; }}
        location = /verdict {{
            internal;
            proxy_pass http://{}/api/v1/verdict;
            proxy_pass_request_body off;
            proxy_pass_request_headers off;
            proxy_set_header Content-Length '';
            proxy_set_header Authorization 'Bearer {token}';
            proxy_set_header Bartizan-Device $http_x_name;
        }}",
        proxy.folder().display(),
        proxy.admin
    );
    let nginx = Nginx::start("", &directives)?;
    let ask = |name: &str| {
        let (status, body) = http(nginx.address, "GET /orders", &format!("X-Name: {name}\r\n"))?;
        assert_eq!(body == "open the valve", status == 200, "{body}");
        anyhow::Ok(status)
    };
    assert_eq!(ask("pump")?, 403);
    let device = proxy.boot(&pump)?;
    proxy.expect("pump: admitted")?;
    // More than the proxy lets other readers ask in one burst.
    for _ in 0..300 {
        assert_eq!(ask("pump")?, 200);
    }
    for name in ["fan", "absent", "", "pump/../pump", "pump, fan"] {
        assert_eq!(ask(name)?, 403, "{name}");
    }
    let twice = format!(
        "{}Bartizan-Device: pump\r\nBartizan-Device: fan\r\n",
        proxy.bearer()?
    );
    assert_eq!(proxy.http("GET /api/v1/verdict", &twice)?.0, 403);

    device.send(Simulated::tamper)?;
    proxy.expect("pump: quarantined")?;
    assert_eq!(ask("pump")?, 403);
    proxy.run("release pump")?;
    proxy.expect("pump: admitted")?;
    assert_eq!(ask("pump")?, 200);

    proxy.run("token revoke nginx")?;
    assert_eq!(ask("pump")?, 401);
    proxy.kill();
    assert_eq!(ask("pump")?, 500);
    Ok(())
}

#[test]
fn the_verdict_on_a_device_that_falls_silent_is_to_deny() -> Result<()> {
    let (proxy, pump) = ungated("timeout = '500ms'\n")?;
    let headers = format!("{}Bartizan-Device: pump\r\n", proxy.bearer()?);
    let wait = |status| {
        eventually("the verdict to change", || {
            Ok((proxy.http("GET /api/v1/verdict", &headers)?.0 == status).then_some(()))
        })
    };
    let device = proxy.boot(&pump)?;
    wait(204)?;
    let _silenced = device.lock();
    wait(403)
}
