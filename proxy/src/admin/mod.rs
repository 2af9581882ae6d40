//! Administration over HTTP: who may ask, and how much. `api` has the routes.

mod api;
mod auth;
mod connections;
mod metrics;
mod page;
mod stream;
mod survey;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bartizan_proxy_api::{CONNECTION_TIME, Token};
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use self::api::ApiError;
use self::connections::{Class, Connections};
use self::stream::Pieces;
use crate::base::tcp::accept;
use crate::service::Service;

/// How long a request's head may take.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 16 << 10;

type Response = hyper::Response<Either<Full<Bytes>, Pieces>>;

/// What every connection shares.
struct Server {
    token: Token,
    service: Arc<Service>,
    connections: Connections,
}

pub(crate) async fn serve(listener: TcpListener, token: Token, service: Arc<Service>) {
    let server = Arc::new(Server {
        token,
        service,
        connections: Connections::default(),
    });
    loop {
        let (stream, _) = accept(&listener).await;
        let shared = server.clone();
        let task = tokio::spawn(async move {
            let handler = service_fn(|request| respond(request, &shared));
            let mut server = http1::Builder::new();
            server
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIMEOUT)
                .max_buf_size(MAX_HEAD)
                .keep_alive(false);
            let _ = tokio::time::timeout(
                CONNECTION_TIME,
                server.serve_connection(TokioIo::new(stream), handler),
            )
            .await;
        });
        server.connections.add(Class::Stranger, task.abort_handle());
        // It gets to read its request before a burst of later ones can displace it.
        tokio::task::yield_now().await;
    }
}

async fn respond(request: Request<Incoming>, server: &Server) -> Result<Response, Infallible> {
    let is_read = request.method() == Method::GET;
    let is_public =
        is_read && !server.service.fixed.private && auth::is_addressed_plainly(&request);
    let response = if is_public || auth::has_token(&request, &server.token) {
        let class = if is_read {
            Class::Reader
        } else {
            Class::Operator
        };
        server.connections.promote(class);
        api::route(request, &server.service).await
    } else {
        Err(ApiError(
            StatusCode::UNAUTHORIZED,
            "this takes the proxy's token: as `Authorization: Bearer TOKEN`, or in a browser as the password".into(),
        ))
    };
    let mut response = response.unwrap_or_else(ApiError::into_response);
    let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
    let challenge =
        is_unauthorized.then_some((header::WWW_AUTHENTICATE, "Basic realm=\"bartizan-proxy\""));
    let always = [
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(
        always
            .into_iter()
            .chain(challenge)
            .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    Ok(response)
}
