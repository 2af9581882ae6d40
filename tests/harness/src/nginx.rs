//! A real nginx on loopback, to stand in front of a proxy or of a webhook's receiver.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::process::Child;

use anyhow::Result;
use bartizan_fetch::host;
use bartizan_process::cleanup::Group;

/// An nginx with one server. It ends when this is dropped, and a failing test shows its log.
pub struct Nginx {
    /// Where it listens.
    pub address: SocketAddr,
    child: Child,
    group: Group,
}

impl Nginx {
    /// `options` end the server's `listen` directive, and `directives` follow that.
    pub fn start(options: &str, directives: &str) -> Result<Self> {
        let group = Group::new()?;
        let folder = group.folder();
        let listener = TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        // Under root its worker would be `nobody`, who cannot read a test's files. Others ignore `user`.
        let file = format!(
            "daemon off; user root; pid pid; error_log log; events {{}}
            http {{ access_log off; {temporary} server {{ listen {address} {options}; {directives} }} }}"
        );
        fs::write(folder.join("nginx.conf"), file)?;
        let mut nginx = host::tool("nginx", "nginx")?;
        nginx.arg("-p").arg(folder);
        nginx.args(["-c", "nginx.conf", "-e", "log"]);
        // It takes over the socket, as in an upgrade. So no other test can take the port first, and a
        // client need not wait for it to start.
        nginx.env("NGINX", "0;").stdin(OwnedFd::from(listener));
        Ok(Self {
            address,
            child: group.spawn(&mut nginx)?,
            group,
        })
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        // These fail only if it has ended already. The group ends its worker.
        let _ = self.child.kill();
        let _ = self.child.wait();
        match fs::read_to_string(self.group.folder().join("log")) {
            Ok(log) => println!("{log}"),
            Err(error) => println!("nginx has no log: {error}"),
        }
    }
}
