//! Administration over HTTP: who may ask, and how much. `api` has the routes, and `page` those for a
//! browser.

mod api;
mod auth;
mod connections;
mod downloads;
mod metrics;
mod orders;
mod page;
mod response;
mod stream;
mod survey;
mod tokens;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bartizan_proxy_api::CONNECTION_TIME;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use self::connections::{Class, Connections};
use self::response::{ApiError, Response};
pub use self::tokens::Tokens;
use crate::base::tcp::accept;
use crate::base::{RateLimiter, aside, lock};
use crate::service::Service;

/// How long a TLS handshake may take, and then a request's head.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 16 << 10;
/// How many requests that only read are served.
const READ_RATE: RateLimiter = RateLimiter::new(200, Duration::from_millis(10));

const HEADERS: [(header::HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
    (header::REFERRER_POLICY, "no-referrer"),
];

/// What every connection shares.
pub struct Server {
    tokens: Tokens,
    service: Arc<Service>,
    reads: Mutex<RateLimiter>,
}

/// One listener. Each has its own room for connections, so that no crowd on the network keeps a local
/// operator out.
struct Door {
    server: Arc<Server>,
    connections: Connections,
    is_public: bool,
}

impl Server {
    pub fn new(tokens: Tokens, service: Arc<Service>) -> Arc<Self> {
        Arc::new(Self {
            tokens,
            service,
            reads: Mutex::new(READ_RATE),
        })
    }

    /// Serves plain HTTP, on loopback.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let is_public = !self.service.fixed.private;
        self.open(listener, is_public, Door::converse).await
    }

    pub async fn serve_with_tls(self: Arc<Self>, listener: TcpListener) {
        self.open(listener, false, Door::secure).await
    }

    async fn open<F: Future<Output = ()> + Send + 'static>(
        self: Arc<Self>,
        listener: TcpListener,
        is_public: bool,
        serve: fn(Arc<Door>, TcpStream) -> F,
    ) {
        let door = Arc::new(Door {
            server: self,
            connections: Connections::default(),
            is_public,
        });
        loop {
            let (stream, _) = accept(&listener).await;
            let task = tokio::spawn(timeout(CONNECTION_TIME, serve(door.clone(), stream)));
            door.connections.add(Class::Stranger, task.abort_handle());
            // It gets to read its request before a burst of later ones can displace it.
            tokio::task::yield_now().await;
        }
    }
}

impl Door {
    async fn secure(self: Arc<Self>, stream: TcpStream) {
        const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis port takes only https://.\n";
        let Some(tls) = self.server.service.tls.borrow().clone() else {
            return;
        };
        // Anyone can start a handshake. The set ends it if this connection is displaced.
        let mut handshake = JoinSet::new();
        handshake.spawn_on(
            TlsAcceptor::from(tls).accept(stream).into_fallible(),
            aside(),
        );
        match timeout(HEAD_TIMEOUT, handshake.join_next()).await {
            Ok(Some(Ok(Ok(stream)))) => self.converse(stream).await,
            Ok(Some(Ok(Err((_, mut stream))))) => drop(stream.write_all(NOT_TLS).await),
            _ => {}
        }
    }

    async fn converse(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD)
            .keep_alive(false);
        let handler = service_fn(|request| self.respond(request));
        // The caller sees whatever has gone wrong.
        let _ = http.serve_connection(TokioIo::new(stream), handler).await;
    }

    async fn respond(&self, request: Request<Incoming>) -> Result<Response, Infallible> {
        let path = request.uri().path();
        let is_for_programs = path.starts_with("/api/") || path == "/metrics";
        let mut response = match page::asset(path) {
            Some(asset) => asset,
            None => match self.route(request, is_for_programs).await {
                Ok(response) => response,
                Err(error) if is_for_programs => error.into_response(),
                Err(error) => page::failure(error),
            },
        };
        let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
        let challenge = is_unauthorized.then_some((header::WWW_AUTHENTICATE, "Bearer"));
        let headers = HEADERS.into_iter().chain(challenge);
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        Ok(response)
    }

    async fn route(
        &self,
        request: Request<Incoming>,
        is_for_programs: bool,
    ) -> Result<Response, ApiError> {
        let server = &self.server;
        let caller = auth::caller(&request, &server.tokens, self.is_public).ok_or_else(|| {
            let advice =
                "this takes a token that has not been revoked, as `Authorization: Bearer TOKEN`";
            ApiError(StatusCode::UNAUTHORIZED, advice.into())
        })?;
        let is_read = request.method().is_safe();
        let is_order = !is_read && caller.access > tokens::Access::Read;
        self.connections.promote(if is_order {
            Class::Operator
        } else {
            Class::Reader
        });
        // Another system may ask for a verdict at each of its own requests.
        let is_counted = is_read && request.uri().path() != api::VERDICT;
        if is_counted && !lock(&server.reads).try_acquire(Instant::now()) {
            return Err(ApiError(
                StatusCode::TOO_MANY_REQUESTS,
                "too many requests".into(),
            ));
        }
        if is_for_programs {
            api::route(request, server, &caller).await
        } else {
            page::route(request.uri(), &server.service, caller).await
        }
    }
}
