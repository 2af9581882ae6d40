//! Keylime's JSON: a runtime policy, the allowlist that came before it, or a policy in the DSSE
//! envelope that `keylime-policy sign` writes.

use std::collections::BTreeMap;

use base64::prelude::*;
use serde::Deserialize;

use crate::error::Error;

const PAYLOAD_TYPE: &str = "application/vnd.keylime+json";

pub struct Policy {
    /// The digests of each path, as they were written.
    pub digests: BTreeMap<String, Vec<String>>,
    pub excludes: Vec<String>,
    pub is_signed: bool,
}

/// A policy or an envelope.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    #[serde(alias = "hashes")]
    digests: Option<BTreeMap<String, Vec<String>>>,
    excludes: Option<Vec<String>>,
    payload: Option<String>,
    #[serde(default)]
    payload_type: String,
}

pub fn parse(file: &[u8]) -> Result<Policy, Error> {
    let mut document = read(file)?;
    let is_signed = document.payload.is_some();
    if let Some(payload) = &document.payload {
        let kind = &document.payload_type;
        if kind != PAYLOAD_TYPE {
            return Err(no_policy(format!("it is an envelope of type {kind:?}")));
        }
        // DSSE allows either alphabet.
        let payload = BASE64_STANDARD.decode(payload.replace('-', "+").replace('_', "/"));
        let payload = payload.map_err(|_| no_policy("its payload is not base64"))?;
        document = read(&payload)?;
    }
    let mut excludes = document.excludes.unwrap_or_default();
    // An empty expression would match every path.
    excludes.retain(|pattern| !pattern.is_empty());
    Ok(Policy {
        digests: (document.digests).ok_or_else(|| no_policy("it has no `digests` or `hashes`"))?,
        excludes,
        is_signed,
    })
}

fn read(json: &[u8]) -> Result<Document, Error> {
    serde_json::from_slice(json).map_err(no_policy)
}

fn no_policy(why: impl std::fmt::Display) -> Error {
    Error(format!("it is not a Keylime runtime policy: {why}"))
}
