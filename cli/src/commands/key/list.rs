//! `bartizan key list`, which reads no secret.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use bartizan_keys::keyring::Keyring;
use bartizan_keys::lifecycle;
use bartizan_keys::register::Register;
use bartizan_keys::stored::{Date, Public};
use bartizan_keys::tunnel::Way;
use serde::Serialize;

#[derive(Serialize)]
struct Row<'a> {
    kind: &'static str,
    name: Option<&'a str>,
    id: String,
    public: Public,
    state: String,
    created: Date,
    retired: Option<Date>,
    revoked: Option<Date>,
    #[serde(skip_serializing_if = "Option::is_none")]
    way: Option<String>,
}

pub fn run(folder: &Path, json: bool) -> Result<()> {
    let (ring, register) = {
        let (_lock, ring) = lifecycle::lock(folder)?;
        let register = Register::if_present(&ring)?;
        (ring, register)
    };
    let rows = rows(&ring, &register);
    let mut out = BufWriter::new(io::stdout().lock());
    if json {
        writeln!(out, "{}", serde_json::to_string_pretty(&rows)?)?
    } else {
        table(&mut out, &rows)?
    }
    Ok(out.flush()?)
}

fn rows<'a>(ring: &Keyring, register: &'a Register) -> Vec<Row<'a>> {
    let row = |kind, public: Public, created, revoked: Option<Date>| Row {
        kind,
        name: None,
        id: public.to_string(),
        public,
        state: revoked.map_or("current", |_| "revoked").into(),
        created,
        retired: None,
        revoked,
        way: None,
    };
    // The fleet key is made with the first signing key.
    let mut rows = vec![row("fleet", ring.fleet, ring.signing[0].created, None)];
    rows.extend(ring.signing.iter().map(|key| Row {
        state: key.state().to_string(),
        retired: key.retired,
        ..row("signing", key.public, key.created, key.revoked)
    }));
    rows.extend(register.tunnels.iter().map(|tunnel| Row {
        name: Some(&tunnel.name),
        way: Some(format!("{} at {}", tunnel.network, tunnel.endpoint)),
        ..row("tunnel", tunnel.public, tunnel.created, None)
    }));
    rows.extend(register.identities.iter().map(|issued| Row {
        name: Some(&issued.name),
        way: match &issued.way {
            Way::Link => None,
            Way::Proxy(endpoint) => Some(format!("no gate, at {endpoint}")),
            Way::Tunnel(name) => issued.address.map(|address| format!("{address} in {name}")),
        },
        ..row("device", issued.public, issued.created, issued.revoked)
    }));
    rows
}

fn table(out: &mut impl Write, rows: &[Row<'_>]) -> io::Result<()> {
    let mut line = |[kind, id, state, created, since, name]: [&str; 6]| {
        let line = format!("{kind:<9}{id:<18}{state:<9}{created:<22}{since:<22}{name}");
        writeln!(out, "{}", line.trim_end())
    };
    line(["KIND", "ID", "STATE", "CREATED", "CHANGED", "NAME"])?;
    rows.iter().try_for_each(|row| {
        let changed = row.revoked.or(row.retired).map_or("-".into(), String::from);
        let created = row.created.to_string();
        let name = row.name.unwrap_or("");
        let name = row
            .way
            .as_ref()
            .map_or(name.into(), |way| format!("{name} ({way})"));
        line([row.kind, &row.id, &row.state, &created, &changed, &name])
    })
}
