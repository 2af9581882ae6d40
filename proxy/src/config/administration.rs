//! The part of the file that faces operators: where they are served, and where they are told of changes.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bartizan_proxy_api::http::Server;
use bartizan_proxy_api::tls::{self, ServerConfig};
use hyper::Uri;

use super::File;

/// The far end of the webhook.
pub struct Receiver {
    /// Its host.
    pub server: Server,
    /// The path and the query there.
    pub path: String,
    /// The file of the key that signs each post.
    pub secret: PathBuf,
}

pub(super) fn receiver(file: &File, folder: &Path) -> Result<Option<Arc<Receiver>>> {
    let Some(text) = &file.webhook else {
        return Ok(None);
    };
    // The message does not quote it, since many such addresses hold a secret.
    let uri = text.trim().parse::<Uri>().ok().filter(Server::is_address);
    let uri = uri.context("`webhook` must be an http:// or https:// address with no password")?;
    let roots = file.webhook_ca.as_ref().map(|path| folder.join(path));
    ensure!(
        roots.is_none() || uri.scheme_str() == Some("https"),
        "`webhook_ca` is of no use unless `webhook` is an https:// address"
    );
    let beside = || Some(file.state.as_ref()?.with_file_name("webhook.secret"));
    let secret = file.webhook_secret.clone().or_else(beside);
    Ok(Some(Arc::new(Receiver {
        server: Server::new(&uri, roots.as_deref())?,
        path: uri
            .path_and_query()
            .map_or("/", |it| it.as_str())
            .to_owned(),
        secret: folder.join(secret.context("a webhook needs a file for its secret")?),
    })))
}

pub(super) fn tls(file: &File, folder: &Path) -> Result<Option<Arc<ServerConfig>>> {
    let load = |https: &super::file::Https| {
        tls::server(&folder.join(&https.certificate), &folder.join(&https.key))
    };
    file.https.as_ref().map(load).transpose()
}

/// Keeps plain HTTP on loopback, where no token crosses a network, and warns if that is not what the
/// file says. Refusing the file would shut every gate.
pub(super) fn confine(admin: Option<SocketAddr>) -> (Option<SocketAddr>, Option<String>) {
    let Some(asked) = admin.filter(|address| !address.ip().is_loopback()) else {
        return (admin, None);
    };
    let local = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), asked.port());
    let warning = format!(
        "`admin` has no TLS, so it listens on {local} and not on {asked}; serve other hosts with [https]"
    );
    (Some(local), Some(warning))
}
