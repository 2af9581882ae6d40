//! The proxy's process: it opens the database and the sockets, starts the tasks, and follows
//! signals.
//!
//! It may assume that the guarded ports are shut already, so a failure here opens nothing.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr as UnixAddr, UnixDatagram};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::admin::{Server, Tokens};
use crate::base::aside;
use crate::base::tcp::{limit_retries, listen};
use crate::config::Config;
use crate::dataplane::Dataplanes;
use crate::dataplane::kernel::Kernel;
use crate::fleet::Fleet;
use crate::journal::{Journal, Store};
use crate::log::{self, log};
use crate::service::Service;
use crate::session;
use crate::webhook::Webhook;

/// How long a proxy that is told to stop waits for its log's reader.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs a proxy, logging to standard output, until it is told to stop. Its gates shut when it ends,
/// however it does.
pub async fn serve(config: Config) -> Result<()> {
    bartizan_keys::random::<1>()?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let mut reloads = signal(SignalKind::hangup())?;
    let mut stops = signal(SignalKind::terminate())?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    log::set_format(config.log);

    let fixed = config.fixed.clone();
    let unusable = || {
        let path = fixed.state.clone().unwrap_or_default();
        format!("cannot use the database {}", path.display())
    };
    let store = Store::open(fixed.state.as_deref()).with_context(unusable)?;
    let mut stored = store.devices().with_context(unusable)?;
    let restored = store.restore_quarantines(&stored).with_context(unusable)?;
    let ports = store.ports().with_context(unusable)?;
    let webhook = Webhook::new(store.posted().with_context(unusable)?, store.last_event());
    let heartbeats = fixed.listen.map(listen).transpose()?;
    heartbeats.iter().try_for_each(limit_retries)?;
    let admin = match &fixed.admin {
        Some((address, file)) => Some((listen(*address)?, Tokens::open(file)?, file)),
        None => None,
    };
    let https = fixed.https.map(listen).transpose()?;

    let (journal, progress) = Journal::start(store, &restored);
    stored.retain(|old| restored.iter().all(|new| new.key != old.key));
    stored.extend(restored);
    let kernel = Arc::new(Kernel::new(&config.outline(), ports, &journal));
    let dataplanes = Dataplanes::new(kernel.clone());
    let fleet = Arc::new(Fleet::new(journal, stored, Box::new(dataplanes), webhook));
    let service = Arc::new(Service::new(fleet.clone(), kernel.clone(), config).await?);

    // None of these tasks runs until `start` waits, and by then every device is in the fleet.
    if let Some(listener) = heartbeats {
        log(format_args!("listening on {}", listener.local_addr()?));
        tokio::spawn(session::listen(listener, fleet.clone()));
    }
    if let Some((listener, tokens, file)) = admin {
        log(format_args!(
            "status page at http://{}/ (the token is in {})",
            listener.local_addr()?,
            file.display()
        ));
        let server = Server::new(tokens, service.clone());
        if let Some(listener) = https {
            log(format_args!(
                "other hosts are served at https://{}/",
                listener.local_addr()?
            ));
            tokio::spawn(server.clone().serve_with_tls(listener));
        }
        tokio::spawn(server.serve(listener));
    }
    tokio::spawn(fleet.clone().follow_journal(progress));
    aside().spawn(fleet.clone().deliver_webhooks());
    tokio::spawn(fleet.clone().keep_time());
    tokio::spawn(fleet.clone().roll_out());
    tokio::spawn(kernel.clone().follow_host(fleet.clone()));
    service.start().await;
    if let Err(error) = notify_systemd() {
        log(format_args!(
            "cannot tell systemd that the proxy is ready: {error}"
        ));
    }

    loop {
        tokio::select! {
            // A failure is in the events.
            _ = reloads.recv() => drop(service.reload(None).await),
            _ = stops.recv() => break,
            _ = interrupts.recv() => break,
        }
    }
    kernel.shut_all();
    let closed = fleet.journal.close().await;
    let _ = tokio::time::timeout(LOG_TIMEOUT, log::drain()).await;
    closed
}

/// Tells systemd, if that started the proxy, that the gates are in place.
fn notify_systemd() -> std::io::Result<()> {
    let Some(path) = std::env::var_os("NOTIFY_SOCKET") else {
        return Ok(());
    };
    let address = match path.as_bytes() {
        [b'@', name @ ..] => UnixAddr::from_abstract_name(name)?,
        _ => UnixAddr::from_pathname(path)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address)?;
    Ok(())
}
