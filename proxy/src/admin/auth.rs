//! The checks that decide who may make a request. The token is compared in constant time.

use std::net::IpAddr;

use bartizan_proxy_api::Token;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::{Method, Request, header};
use subtle::ConstantTimeEq;

/// Whether `request` carries `token`. A browser can give it as a password, but only for reading: it
/// would send that password with another site's requests too.
pub fn has_token<B>(request: &Request<B>, token: &Token) -> bool {
    let given = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = match given {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim().into(),
        Some((scheme, pair))
            if scheme.eq_ignore_ascii_case("basic") && request.method() == Method::GET =>
        {
            let pair = BASE64_STANDARD.decode(pair.trim()).unwrap_or_default();
            pair.splitn(2, |&byte| byte == b':')
                .nth(1)
                .unwrap_or_default()
                .to_vec()
        }
        _ => Vec::new(),
    };
    given.ct_eq(token.reveal().as_bytes()).into()
}

/// A site whose name has been pointed at this host must not read through a visitor's browser.
pub fn is_addressed_plainly<B>(request: &Request<B>) -> bool {
    let host = request.headers().get(header::HOST).and_then(|host| {
        host.to_str()
            .ok()?
            .parse::<hyper::http::uri::Authority>()
            .ok()
    });
    host.is_none_or(|host| {
        host.host() == "localhost"
            || host
                .host()
                .trim_matches(['[', ']'])
                .parse::<IpAddr>()
                .is_ok()
    })
}
