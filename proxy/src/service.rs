//! A running proxy's configuration: putting it in force, and reloading it.
//!
//! Reloads run one at a time. One that fails never opens a gate, and still cuts every device whose
//! key has been withdrawn.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bartizan_proxy_api::tls::ServerConfig;
use bartizan_proxy_api::{Event, Kind};
use tokio::sync::{Mutex, watch};

use crate::config::{Config, Fixed};
use crate::dataplane::kernel::Kernel;
use crate::fleet::{Fleet, Offer};
use crate::log;

/// A running proxy.
pub struct Service {
    pub fleet: Arc<Fleet>,
    pub kernel: Arc<Kernel>,
    pub fixed: Fixed,
    /// The certificate in force, which a reload renews.
    pub tls: watch::Sender<Option<Arc<ServerConfig>>>,
    /// What is in force, locked for the whole of a reload.
    config: Mutex<Config>,
}

impl Service {
    /// Guards `config`'s ports. Its devices are not served until [`Self::start`].
    pub async fn new(fleet: Arc<Fleet>, kernel: Arc<Kernel>, config: Config) -> Result<Self> {
        let configured = kernel.configure(&fleet, &config);
        // Even if no gate can ever open, its port is remembered.
        kernel.enforce(&fleet).await;
        configured?;
        fleet
            .webhook
            .configure(config.webhook.as_ref(), &fleet.journal)?;
        Ok(Self {
            fleet,
            kernel,
            fixed: config.fixed.clone(),
            tls: watch::Sender::new(config.tls.clone()),
            config: Mutex::new(config),
        })
    }

    /// Puts the devices of the first configuration in force. A reload waits for that.
    pub async fn start(&self) {
        self.apply(&*self.config.lock().await).await;
    }

    async fn apply(&self, config: &Config) {
        let fleet = &self.fleet;
        log::set_format(config.log);
        fleet.journal.set_retention(config.retention);
        self.tls.send_replace(config.tls.clone());
        config
            .warning
            .iter()
            .for_each(|warning| fleet.journal.record(warning));
        fleet.configure(config);
        // A failure is in the log, and the proxy is of use without its disk: it can still cut.
        let _ = fleet.stored().await;
        for path in config.devices.iter().flat_map(|device| &device.payloads) {
            fleet
                .roster()
                .offers
                .entry(path.clone())
                .or_insert_with(|| Offer::new(path.clone(), &fleet.journal));
        }
    }

    /// Reads the file again. An entry that is wrong is an error, but the others take effect. If the
    /// file as a whole is wrong, the old one stays in force, less the devices whose keys have gone.
    pub async fn reload(&self, by: Option<String>) -> Result<()> {
        let mut config = self.config.lock().await;
        let old = config.clone();
        let running = self.fleet.running_releases();
        let read = tokio::task::spawn_blocking(move || successor(old, &running));
        let (new, read) = read.await.expect("a panic ends the proxy");
        *config = new;

        let gate = self.kernel.configure(&self.fleet, &config);
        let journal = &self.fleet.journal;
        let webhook = self
            .fleet
            .webhook
            .configure(config.webhook.as_ref(), journal);
        self.apply(&config).await;
        self.kernel.enforce(&self.fleet).await;
        let record = |message: String| {
            let event = Event::new(None, Kind::Service, message);
            journal.write(None, vec![Event { by, ..event }]);
        };
        if let Err(error) = read
            .context("the old configuration stays in force")
            .and(gate)
            .and(webhook)
        {
            record(format!("{error:#}"));
            return Err(error);
        }
        let count = config.devices.len();
        let plural = if count == 1 { "" } else { "s" };
        record(format!(
            "reloaded the configuration: {count} device{plural}"
        ));
        config
            .require_sound_entries()
            .context("the other entries are in force")
    }
}

/// What is to be in force after `old`, and whether its file could be used.
fn successor(mut old: Config, running: &HashMap<String, u64>) -> (Config, Result<()>) {
    let read = || {
        let path = old
            .source
            .as_ref()
            .context("this proxy was started without --config")?;
        let new = Config::load(path)?;
        if let Some(key) = new.fixed.difference(&old.fixed) {
            bail!("{key} is among the keys that change only with a restart");
        }
        Ok(new)
    };
    match read() {
        Ok(mut new) => {
            new.reject_lost_releases(&old, running);
            new.inherit(&old);
            (new, Ok(()))
        }
        Err(error) => {
            old.reject_withdrawn_keys();
            (old, Err(error))
        }
    }
}
