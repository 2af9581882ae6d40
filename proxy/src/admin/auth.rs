//! The checks that decide who has made a request.
//!
//! A token comes only in a header that the caller has to set. A browser never adds that by itself, so
//! no other site can give an order in a visitor's name.

use std::net::IpAddr;

use hyper::{Request, header};

use super::tokens::{Access, Caller, Tokens};

/// `is_public` if this listener lets local users read without a token.
pub fn caller<B>(request: &Request<B>, tokens: &Tokens, is_public: bool) -> Option<Caller> {
    let header = request.headers().get(header::AUTHORIZATION);
    let Some(header) = header else {
        return (is_public && request.method().is_safe() && is_addressed_plainly(request))
            .then_some(Caller {
                name: None,
                access: Access::Read,
            });
    };
    let (scheme, token) = header.to_str().ok()?.split_once(' ')?;
    tokens
        .holder(token.trim())
        .filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}

/// A site whose name has been pointed at this host must not read through a visitor's browser.
fn is_addressed_plainly<B>(request: &Request<B>) -> bool {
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
