//! The kinds of response.

use bartizan_proxy_api::ErrorBody;
use http_body_util::{Either, Full};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::Serialize;

use super::stream::{Pieces, Pipe};

pub const JSON: &str = "application/json";
pub const JSON_LINES: &str = "application/x-ndjson";
pub const HTML: &str = "text/html; charset=utf-8";

pub type Response = hyper::Response<Either<Full<Bytes>, Pieces>>;

pub struct ApiError(pub StatusCode, pub String);

impl ApiError {
    pub fn into_response(self) -> Response {
        with_status(self.0, json(&ErrorBody { error: self.1 }))
    }
}

pub fn fail_with<E: ToString>(status: StatusCode) -> impl Fn(E) -> ApiError {
    move |cause| ApiError(status, cause.to_string())
}

pub fn with_status(status: StatusCode, mut response: Response) -> Response {
    *response.status_mut() = status;
    response
}

fn typed(kind: &'static str, body: Either<Full<Bytes>, Pieces>) -> Response {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

pub fn whole(kind: &'static str, body: impl Into<Bytes>) -> Response {
    typed(kind, Either::Left(Full::new(body.into())))
}

pub fn json(value: &impl Serialize) -> Response {
    whole(
        JSON,
        serde_json::to_string(value).expect("every view can be written") + "\n",
    )
}

/// A response whose length, or whose making, grows with the fleet, the log or a device's list.
pub fn streamed(
    kind: &'static str,
    make: impl FnOnce(&mut Pipe) -> anyhow::Result<()> + Send + 'static,
) -> Response {
    typed(kind, Either::Right(Pieces::of(make)))
}
