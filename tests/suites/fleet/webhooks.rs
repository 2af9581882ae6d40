//! The webhook: its signature, its TLS, and what it still posts after a crash.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use anyhow::{Context, Result};
use bartizan_fakes::device::Simulated;
use bartizan_harness::nginx::Nginx;
use bartizan_harness::openssl;
use bartizan_harness::proxy::{Proxy, TIMEOUT, eventually};
use serde_json::Value;

use crate::{DEFAULTS, admitted, entry};

/// A webhook's receiver, and the line of the proxy's file that names it.
pub fn webhook() -> Result<(TcpListener, String)> {
    let receiver = TcpListener::bind("127.0.0.1:0")?;
    receiver.set_nonblocking(true)?;
    let key = format!("webhook = 'http://{}/hook'\n", receiver.local_addr()?);
    Ok((receiver, key))
}

/// Reads the next request's body, and answers with `status`.
pub fn take_post(receiver: &TcpListener, status: u16) -> Result<Value> {
    Post::take(receiver, status)?.event()
}

struct Post {
    head: Vec<String>,
    body: String,
}

impl Post {
    fn take(receiver: &TcpListener, status: u16) -> Result<Self> {
        let (stream, _) = eventually("a post", || Ok(receiver.accept().ok()))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut reader = BufReader::new(&stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let mut post = Self {
            head: lines.take_while(|line| !line.is_empty()).collect(),
            body: String::new(),
        };
        let length = post.header("content-length")?.parse()?;
        reader.take(length).read_to_string(&mut post.body)?;
        // In one write: a second would fail if the proxy has tired of waiting.
        let answer = format!("HTTP/1.1 {status} -\r\ncontent-length: 0\r\n\r\n");
        (&stream).write_all(answer.as_bytes())?;
        Ok(post)
    }

    fn header(&self, name: &str) -> Result<&str> {
        let mut headers = self.head.iter().filter_map(|line| line.split_once(": "));
        let found = headers.find(|(key, _)| key.eq_ignore_ascii_case(name));
        Ok(found
            .with_context(|| format!("{:?} lacks {name}", self.head))?
            .1)
    }

    fn event(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.body)?)
    }

    /// Checks it as Standard Webhooks has a receiver do.
    fn assert_is_signed_by(&self, proxy: &Proxy) -> Result<()> {
        let openssl = |words: &str, input: &[u8]| openssl::run(proxy.folder(), words, input);
        let secret = fs::read_to_string(proxy.folder().join("state/webhook.secret"))?;
        let digits = secret.strip_prefix("whsec_").context("it has no prefix")?;
        let key = hex::encode(openssl("base64 -d", digits.as_bytes())?);
        let [id, time] = [
            self.header("webhook-id")?,
            self.header("webhook-timestamp")?,
        ];
        let code = openssl(
            &format!("dgst -sha256 -binary -mac HMAC -macopt hexkey:{key}"),
            format!("{id}.{time}.{}", self.body).as_bytes(),
        )?;
        let signature = String::from_utf8(openssl("base64 -A", &code)?)?;
        assert_eq!(
            self.header("webhook-signature")?,
            format!("v1,{}", signature.trim())
        );
        assert!(!proxy.log().concat().contains(digits.trim()));
        Ok(())
    }
}

/// Puts nginx in front of `receiver`, with a certificate from the authority `ca.pem`.
fn secure(proxy: &Proxy, receiver: &TcpListener) -> Result<Nginx> {
    openssl::authority(proxy.folder(), "ca")?;
    openssl::certificate(proxy.folder(), "hook", "127.0.0.1", "ca")?;
    let folder = proxy.folder().display();
    let directives = format!(
        "ssl_certificate {folder}/hook.pem; ssl_certificate_key {folder}/hook.key;
        location / {{ proxy_pass http://{}; }}",
        receiver.local_addr()?
    );
    Nginx::start("ssl", &directives)
}

#[test]
fn posts_that_a_killed_proxy_had_not_sent_arrive_signed_and_in_order_over_tls() -> Result<()> {
    let mut proxy = Proxy::new()?;
    let (receiver, _) = webhook()?;
    let nginx = secure(&proxy, &receiver)?;
    let identity = proxy.provision("pump")?;
    openssl::authority(proxy.folder(), "other")?;
    let trust = |proxy: &Proxy, authority: &str| {
        proxy.configure(&format!(
            "webhook = 'https://{}/hook?site=east'\nwebhook_ca = '{authority}.pem'\n{DEFAULTS}{}",
            nginx.address,
            entry("pump")
        ))
    };

    // Nothing goes to a receiver that the proxy cannot trust.
    trust(&proxy, "other")?;
    proxy.start()?;
    assert!(proxy.expect("the webhook fails")?.contains("certificate"));
    let device = proxy.boot(&identity)?;
    proxy.expect("admitted")?;
    device.send(Simulated::tamper)?;
    proxy.expect("quarantined")?;
    let (_, metrics) = proxy.http("GET /metrics", &proxy.bearer()?)?;
    assert!(
        metrics.contains("\nbartizan_webhook_failing 1"),
        "{metrics}"
    );
    proxy.kill();
    assert!(receiver.accept().is_err());

    trust(&proxy, "ca")?;
    proxy.start()?;
    proxy.run("release pump")?;
    let mut events: Vec<Value> = serde_json::from_value(proxy.json("events pump")?)?;
    events.retain(|event| {
        ["waiting", "admitted", "quarantined"]
            .map(Value::from)
            .contains(&event["kind"])
    });
    let quarantines = events.iter().filter(|event| event["kind"] == "quarantined");
    assert_eq!(quarantines.count(), 1, "a restart is no new quarantine");
    assert_eq!(events.last().unwrap()["by"], "root");
    for event in events {
        let post = Post::take(&receiver, 204)?;
        assert!(post.head[0].starts_with("POST /hook?site=east "));
        assert_eq!(post.event()?, event);
        post.assert_is_signed_by(&proxy)?;
    }
    Ok(())
}

#[test]
fn a_post_that_is_sent_again_keeps_its_id_and_one_that_was_taken_is_not_sent_again() -> Result<()> {
    let (receiver, key) = webhook()?;
    let (mut proxy, _, _device) = admitted(&key, "")?;
    while take_post(&receiver, 204)?["kind"] != "admitted" {}
    proxy.run("quarantine pump")?;
    let refused = Post::take(&receiver, 503)?;
    proxy.expect("the webhook fails")?;
    // A read comes after every write in hand.
    proxy.run("events")?;
    proxy.kill();
    // On a slow host it has tried again by now.
    while receiver.accept().is_ok() {}

    proxy.start()?;
    let again = Post::take(&receiver, 204)?;
    assert_eq!(again.body, refused.body);
    assert_eq!(again.header("webhook-id")?, refused.header("webhook-id")?);
    again.assert_is_signed_by(&proxy)
}
