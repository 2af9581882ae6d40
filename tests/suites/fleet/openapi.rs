//! What other programs are told of the proxy is true: its OpenAPI description, and its alert rules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::bundle::CHUNK;
use bartizan_bundle::Contents;
use bartizan_fakes::device::{self, Simulated};
use bartizan_harness::proxy::{Proxy, TIMEOUT, eventually};
use bartizan_keys::signing::SecretKey;
use bartizan_pack::padded;
use serde_json::{Value, json};

use crate::{DEFAULTS, admitted, entry};

const DESCRIPTION: &str = include_str!("../../../proxy/openapi.json");
const ALERTS: &str = include_str!("../../../proxy/prometheus/alerts.yml");

/// The description. It is read more strictly than JSON Schema says: an object may have only the
/// properties that are named. Patterns and bounds are not checked.
struct Description(Value);

impl Description {
    fn new() -> Result<Self> {
        Ok(Self(serde_json::from_str(DESCRIPTION)?))
    }

    /// Each route, such as `GET /metrics`, and what is said of it.
    fn operations(&self) -> BTreeMap<String, &Value> {
        let routes = members(&self.0["paths"]).flat_map(|(path, methods)| {
            members(methods)
                .map(move |(method, it)| (format!("{} {path}", method.to_uppercase()), it))
        });
        routes.collect()
    }

    fn resolve<'a>(&'a self, item: &'a Value) -> Result<&'a Value> {
        let Some(target) = item["$ref"].as_str() else {
            return Ok(item);
        };
        let found = self.0.pointer(target.trim_start_matches('#'));
        found.with_context(|| format!("there is no {target}"))
    }

    /// The schemas that `schema` joins with `allOf`, or else itself.
    fn parts<'a>(&'a self, schema: &'a Value) -> Result<Vec<&'a Value>> {
        let schema = self.resolve(schema)?;
        let Some(all) = schema["allOf"].as_array() else {
            return Ok(vec![schema]);
        };
        let parts = all.iter().map(|part| self.parts(part));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    fn check(&self, schema: &Value, value: &Value) -> Result<()> {
        let parts = self.parts(schema)?;
        let schema = parts[0];
        if let Some(choices) = schema["oneOf"].as_array() {
            let faults =
                Vec::from_iter(choices.iter().filter_map(|it| self.check(it, value).err()));
            let fits = choices.len() - faults.len();
            ensure!(fits == 1, "{value} fits {fits} choices: {faults:?}");
            return Ok(());
        }
        let kind = json!(type_of(value));
        ensure!(
            schema["type"] == kind || items(&schema["type"]).contains(&kind),
            "{value} is not of the type {}",
            schema["type"]
        );
        let allowed = items(&schema["enum"]);
        ensure!(
            allowed.is_empty() || allowed.contains(value),
            "{value} is not listed"
        );
        for item in items(value) {
            self.check(&schema["items"], item)?;
        }
        for name in parts.iter().flat_map(|part| items(&part["required"])) {
            ensure!(
                members(value).any(|(key, _)| name == key),
                "{name} is missing from {value}"
            );
        }
        for (name, property) in members(value) {
            let named = parts.iter().find_map(|part| part["properties"].get(name));
            match named.unwrap_or(&schema["additionalProperties"]) {
                Value::Bool(true) => {}
                Value::Bool(false) | Value::Null => bail!("`{name}` is not described"),
                schema => self
                    .check(schema, property)
                    .with_context(|| format!("in `{name}`"))?,
            }
        }
        Ok(())
    }

    /// Checks a `response` to `operation`, and returns its last value of JSON.
    fn check_response(&self, operation: &Value, response: &Response) -> Result<Value> {
        let Response { status, kind, body } = response;
        let described = operation["responses"].get(status.to_string());
        let described = self.resolve(described.context("its status is not described")?)?;
        let Some(content) = described.get("content") else {
            ensure!(body.is_empty(), "it has a body");
            return Ok(Value::Null);
        };
        let content = content.get(kind).context("its type is not described")?;
        if !kind.ends_with("json") {
            return Ok(Value::Null);
        }
        let mut last = None;
        for value in serde_json::Deserializer::from_str(body).into_iter() {
            self.check(&content["schema"], last.insert(value?))?;
        }
        last.context("it has no body")
    }
}

fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

#[derive(Debug)]
struct Response {
    status: u16,
    kind: String,
    body: String,
}

/// As [`Proxy::http`], with a body and the response's type.
fn send(proxy: &Proxy, request: &str, headers: &str, body: &str) -> Result<Response> {
    let mut stream = TcpStream::connect(proxy.admin)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let length = body.len();
    let whole = format!("{request} HTTP/1.0\r\n{headers}Content-Length: {length}\r\n\r\n{body}");
    stream.write_all(whole.as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    let (head, body) = answer.split_once("\r\n\r\n").context("that is not HTTP")?;
    let kind = head
        .lines()
        .find_map(|it| it.strip_prefix("content-type: "));
    Ok(Response {
        status: head.split(' ').nth(1).unwrap_or_default().parse()?,
        kind: kind.unwrap_or_default().to_owned(),
        body: body.to_owned(),
    })
}

/// Whether `request` is for `route`, whose path may have parameters.
fn is_for(route: &str, request: &str) -> bool {
    let request = request.split('?').next().unwrap_or_default();
    let [route, request] = [route, request].map(|it| Vec::from_iter(it.split('/')));
    let fits = |(part, given): (&&str, &&str)| part == given || part.starts_with('{');
    route.len() == request.len() && route.iter().zip(&request).all(fits)
}

/// Asks a proxy, and checks each response against the description.
struct Client {
    description: Description,
    /// The routes that have not been tried.
    untried: BTreeSet<String>,
    headers: String,
}

impl Client {
    fn new(headers: String) -> Result<Self> {
        let description = Description::new()?;
        Ok(Self {
            untried: description.operations().into_keys().collect(),
            description,
            headers,
        })
    }

    /// `line` is the status to expect, the method, the path and any body, with spaces between.
    fn ask(&mut self, proxy: &Proxy, line: &str) -> Result<Value> {
        let words = Vec::from_iter(line.splitn(4, ' '));
        let (status, request) = (words[0].parse::<u16>()?, words[1..3].join(" "));
        let body = words.get(3).copied().unwrap_or_default();
        let mut operations = self.description.operations().into_iter();
        let found = operations.find(|(route, _)| is_for(route, &request));
        let (route, operation) = found.with_context(|| format!("{request} is not described"))?;
        self.untried.remove(&route);

        if status != 400 && !body.is_empty() {
            let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
            let checked = self.description.check(schema, &serde_json::from_str(body)?);
            checked.with_context(|| format!("the body of {line}"))?;
        }
        let response = send(proxy, &request, &self.headers, body)?;
        ensure!(response.status == status, "{line} got {response:?}");
        let checked = self.description.check_response(operation, &response);
        checked.with_context(|| format!("{line} got {response:?}"))
    }

    fn ask_each(&mut self, proxy: &Proxy, lines: &str) -> Result<()> {
        let mut lines = lines.trim().lines();
        lines.try_for_each(|line| self.ask(proxy, line.trim()).map(drop))
    }
}

#[test]
fn each_described_route_is_served_and_answers_as_described() -> Result<()> {
    // `fan` has no keys, so it is disabled.
    let keys = format!(
        "group = 'site'\nlabels = {{ town = 'leeds' }}\n{}",
        entry("fan")
    );
    let (mut proxy, _, device) = admitted("[group.site]\n", &keys)?;
    let mut client = Client::new(proxy.bearer()? + "Bartizan-Device: pump\r\n")?;
    let nonce = json!({ "nonce": "5a".repeat(32) });
    client.ask(
        &proxy,
        &format!("200 POST /api/v1/devices/pump/evidence {nonce}"),
    )?;
    let served = client.ask(&proxy, "200 GET /api/v1/openapi.json")?;
    assert!(served == client.description.0);
    client.ask_each(
        &proxy,
        r#"
        200 GET /metrics
        204 GET /api/v1/verdict
        200 GET /api/v1/devices
        200 GET /api/v1/devices?name=pump&group=site&label=town=leeds&state=admitted&search=p&offset=0&limit=1
        400 GET /api/v1/devices?colour=red
        404 GET /api/v1/devices?group=absent
        200 GET /api/v1/devices/pump
        200 GET /api/v1/devices/fan
        404 GET /api/v1/devices/absent
        200 GET /api/v1/devices/pump/report
        200 GET /api/v1/devices/fan/report
        400 POST /api/v1/devices/pump/evidence
        409 POST /api/v1/devices/pump/release
        409 POST /api/v1/devices/pump/update {"reason": "it has no bundle"}
        400 POST /api/v1/devices/pump/maintenance
        200 POST /api/v1/devices/pump/maintenance {"seconds": 600, "reason": "a test"}
        200 POST /api/v1/orders/maintenance {"seconds": 0, "all": true}
        200 POST /api/v1/orders/update {"devices": {"names": ["pump", "fan"]}}
        400 POST /api/v1/orders/release
        404 POST /api/v1/orders/release {"devices": {"group": "absent"}}
        409 POST /api/v1/ports/absent/free {"reason": "it is not guarded"}
        "#,
    )?;

    device.send(Simulated::tamper)?;
    proxy.expect("quarantined")?;
    let report = client.ask(&proxy, "200 GET /api/v1/devices/pump/report")?;
    assert!(report["findings"][0].is_object() && report["monitors"][0].is_object());
    assert!(report["attestation"].is_object() && report["overview"].is_object());
    client.ask_each(
        &proxy,
        r#"
        403 GET /api/v1/verdict
        200 POST /api/v1/devices/pump/release {"restart": false}
        200 POST /api/v1/devices/pump/quarantine
        409 POST /api/v1/devices/fan/quarantine
        200 POST /api/v1/orders/quarantine {"devices": {"labels": ["town=leeds"], "search": "pump"}}
        200 POST /api/v1/orders/release {"devices": {"state": "quarantined"}, "restart": true}
        200 POST /api/v1/tokens {"name": "ann", "read_only": true}
        422 POST /api/v1/tokens {"name": "ann"}
        200 GET /api/v1/tokens
        200 POST /api/v1/tokens/ann/revoke
        422 POST /api/v1/tokens/absent/revoke
        200 GET /api/v1/events
        200 GET /api/v1/events?device=pump&after=1&before=99&limit=5
        400 GET /api/v1/events?limit=10001
        200 POST /api/v1/backup
        "#,
    )?;
    proxy.configure(&format!("{DEFAULTS}{}", entry("pump")))?;
    client.ask(&proxy, "200 POST /api/v1/reload")?;
    proxy.configure("nonsense")?;
    client.ask(&proxy, "422 POST /api/v1/reload")?;
    assert!(client.untried.is_empty(), "{:?}", client.untried);
    Ok(())
}

#[test]
fn each_route_refuses_the_callers_that_its_description_says() -> Result<()> {
    let (proxy, _, _device) = admitted("private = false\n", "")?;
    let make = r#"200 POST /api/v1/tokens {"name": "ann", "read_only": true}"#;
    let made = Client::new(proxy.bearer()?)?.ask(&proxy, make)?;
    let token = made["token"].as_str().context("it has no secret")?;
    let named = "Bartizan-Device: pump\r\n";
    let mut stranger = Client::new("Authorization: Bearer wrong\r\n".into())?;
    let mut reader = Client::new(format!("Authorization: Bearer {token}\r\n{named}"))?;

    for (route, operation) in Description::new()?.operations() {
        let request = route.replace("{name}", "pump").replace("{port}", "absent");
        stranger.ask(&proxy, &format!("401 {request}"))?;
        let status = match operation["responses"].get("403") {
            _ if route.ends_with("/verdict") => 204,
            Some(_) => 403,
            None => 200,
        };
        reader.ask(&proxy, &format!("{status} {request}"))?;
        let is_public = items(&operation["security"]).contains(&json!({}));
        assert_eq!(proxy.http(&request, named)?.0 < 300, is_public, "{route}");
    }
    Ok(())
}

#[test]
fn an_update_and_its_rollout_are_as_described() -> Result<()> {
    let mut proxy = Proxy::new()?;
    proxy.provision("pump")?;
    let contents = Contents {
        board: padded("qemu-virt"),
        fits: &[padded("pump")],
        version: 2,
        security: 0,
        reference: &device::reference(2),
        boot: &[2; CHUNK],
        root: None,
    };
    let file = File::create(proxy.folder().join("2.bundle"))?;
    bartizan_bundle::write(&file, &contents, &SecretKey::new(&[1; _]))?;
    proxy.configure(&format!("{}bundle = '2.bundle'\n", entry("pump")))?;
    proxy.start()?;

    let mut client = Client::new(proxy.bearer()?)?;
    client.ask(&proxy, "200 POST /api/v1/devices/pump/update")?;
    eventually("the rollout to be counted", || {
        let fleet = client.ask(&proxy, "200 GET /api/v1/devices")?;
        assert!(fleet["devices"][0]["update"].is_object());
        Ok(fleet["rollouts"][0].is_object().then_some(()))
    })
}

#[test]
fn a_property_that_is_extra_missing_or_of_another_type_does_not_pass() -> Result<()> {
    let description = Description::new()?;
    let schema = json!({ "$ref": "#/components/schemas/Refusal" });
    description.check(&schema, &json!({ "name": "pump", "error": "no" }))?;
    for wrong in [
        json!({ "name": "pump", "error": "no", "more": 1 }),
        json!({ "name": "pump" }),
        json!({ "name": "pump", "error": null }),
    ] {
        assert!(description.check(&schema, &wrong).is_err(), "{wrong}");
    }
    Ok(())
}

#[test]
fn each_metric_that_an_alert_names_is_served() -> Result<()> {
    fn metrics_in(text: &str) -> impl Iterator<Item = &str> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("bartizan_"))
    }
    let (proxy, _, _device) = admitted("", "")?;
    let (_, text) = proxy.http("GET /metrics", &proxy.bearer()?)?;
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    let served = BTreeSet::from_iter(samples.flat_map(metrics_in));
    let named = BTreeSet::from_iter(metrics_in(ALERTS));
    assert!(!named.is_empty());
    assert!(named.is_subset(&served), "{:?}", &named - &served);
    Ok(())
}
