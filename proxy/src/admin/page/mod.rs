//! The status page. The proxy writes all of its markup, and escapes every value as it goes in.
//!
//! `page.js` only fetches the page again with the token, and changes what differs. For that, an element
//! that can come, go or move needs an `id`.

mod device;
mod fleet;

use std::io::Write;

use bartizan_proxy_api::{Moment, State, Summary, storage_alarm};
use hyper::{StatusCode, Uri};
use maud::{DOCTYPE, Markup, html};

use super::response::{ApiError, HTML, Response, fail_with, streamed, whole, with_status};
use super::survey::Survey;
use super::tokens::{Access, Caller};
use crate::service::Service;

/// The files that say nothing of the fleet, and so need no token.
pub fn asset(path: &str) -> Option<Response> {
    match path {
        "/page.css" => Some(whole("text/css; charset=utf-8", include_str!("page.css"))),
        "/page.js" => Some(whole(
            "text/javascript; charset=utf-8",
            include_str!("page.js"),
        )),
        _ => None,
    }
}

pub async fn route(uri: &Uri, service: &Service, caller: Caller) -> Result<Response, ApiError> {
    let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let path = Vec::from_iter(uri.path().split('/').filter(|part| !part.is_empty()));
    match path[..] {
        [] => {
            let view = fleet::View::of(query).map_err(fail_with(StatusCode::BAD_REQUEST))?;
            let survey = Survey::of(service);
            Ok(streamed(HTML, move |out| {
                let page = frame("Fleet", Some(&caller), view.render(&survey));
                Ok(out.write_all(page.0.as_bytes())?)
            }))
        }
        ["devices", name] => {
            let content = device::render(&service.fleet, name, query, &caller).await?;
            Ok(whole(HTML, frame(name, Some(&caller), content).0))
        }
        _ => Err(ApiError(
            StatusCode::NOT_FOUND,
            "there is no such page".into(),
        )),
    }
}

pub fn failure(ApiError(status, cause): ApiError) -> Response {
    let page = match status {
        StatusCode::UNAUTHORIZED => frame("Sign in", None, sign_in()),
        _ => {
            let title = status.canonical_reason().unwrap_or("Error");
            let content = html! {
                h1 tabindex="-1" { (title) }
                p { "The proxy says: " (cause) "." }
                p { a href="/" { "Search the fleet" } }
            };
            frame(title, None, content)
        }
    };
    with_status(status, whole(HTML, page.0))
}

fn sign_in() -> Markup {
    html! {
        h1 tabindex="-1" { "Sign in" }
        // The fields have no names, so the browser itself never sends the token.
        form #sign-in {
            label for="token" { "Token" }
            input #token type="password" required autocomplete="current-password" spellcheck="false";
            label.choice { input #remember type="checkbox"; " Stay signed in on this browser" }
            button { "Sign in" }
        }
        p.dim {
            "Whoever runs the proxy makes a token with " code { "bartizan-proxy token create NAME" } "."
        }
        noscript { p.alarm { "This page needs JavaScript." } }
    }
}

fn frame(title: &str, caller: Option<&Caller>, content: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " - Bartizan" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="/page.css";
                script src="/page.js" {}
            }
            body {
                div #news role="status" {}
                div #page {
                    header {
                        a href="/" { "Bartizan proxy" }
                        span.dim { (time(Moment::now())) " UTC" }
                        @if let Some(Caller { name: Some(name), access }) = caller {
                            span #caller {
                                (name) @if *access == Access::Read { " (read-only)" }
                                " " button #sign-out type="button" { "Sign out" }
                            }
                        }
                    }
                    main { (content) }
                }
            }
        }
    }
}

fn time(moment: Moment) -> String {
    let text = moment.to_string().replace('T', " ");
    text.split('.').next().unwrap_or_default().to_owned()
}

fn age(milliseconds: Option<u64>) -> String {
    match milliseconds.map(|age| age / 1000) {
        None => "never".into(),
        Some(seconds @ ..120) => format!("{seconds} s ago"),
        Some(seconds @ ..7200) => format!("{} min ago", seconds / 60),
        Some(seconds) => format!("{} h ago", seconds / 3600),
    }
}

fn alarm(storage_error: Option<&str>) -> Markup {
    html! {
        @if let Some(error) = storage_error {
            p #storage .alarm { (storage_alarm(error)) }
        }
    }
}

fn badge(state: State) -> Markup {
    html! { span class={ "badge " (state) } { (state) } }
}

fn release(device: &Summary) -> &str {
    device
        .attestation
        .as_ref()
        .map_or("none", |attestation| &attestation.release)
}
