//! A headless Chromium, driven as a visitor would drive it, by the Chrome DevTools Protocol.
//!
//! The protocol runs over a pipe, as JSON with a NUL after each message. The browser resolves no name,
//! so it reaches nothing but 127.0.0.1.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use bartizan_fetch::host;
use bartizan_process::cleanup::Group;
use serde_json::{Value, json};

use crate::proxy::{TIMEOUT, eventually};

const FLAGS: [&str; 11] = [
    "--remote-debugging-pipe",
    "--no-sandbox",
    "--no-zygote",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-crash-reporter",
    "--disable-smooth-scrolling",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// The keys that a test presses.
#[derive(Clone, Copy, Debug)]
pub enum Key {
    /// Moves the focus on.
    Tab,
    /// Follows a link, or sends a form.
    Enter,
}

/// A browser with one tab. A script's uncaught exception fails whichever call is waiting.
pub struct Browser {
    child: Child,
    commands: ChildStdin,
    messages: Receiver<Vec<u8>>,
    /// The number of the last command.
    sent: u64,
    /// The tab's, once there is one.
    session: Option<Value>,
    has_loaded: bool,
    group: Group,
}

impl Browser {
    /// Starts one, with a window 1280 px wide.
    pub fn new() -> Result<Self> {
        let group = Group::new()?;
        let chromium = host::tool("chromium-headless-shell", "chromium-headless-shell")?;
        let mut shell = Command::new("sh");
        // Chromium reads descriptor 3, and writes to 4.
        shell
            .args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 </dev/null >&2"#])
            .arg(chromium.get_program())
            .envs(chromium.get_envs().filter_map(|(key, it)| Some((key, it?))))
            .args(FLAGS)
            .arg(format!("--user-data-dir={}", group.folder().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(fs::File::create(group.folder().join("log"))?);
        let mut child = group.spawn(&mut shell)?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            let mut messages = output.split(0).map_while(Result::ok);
            messages.try_for_each(|message| sender.send(message))
        });
        let mut browser = Self {
            commands: child.stdin.take().expect("it is piped"),
            child,
            messages,
            sent: 0,
            session: None,
            has_loaded: false,
            group,
        };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}))?;
        let tab = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", tab)?["sessionId"].take());
        browser.call("Page.enable", json!({}))?;
        browser.call("Runtime.enable", json!({}))?;
        let focused = json!({"enabled": true});
        browser.call("Emulation.setFocusEmulationEnabled", focused)?;
        browser.resize(1280)?;
        Ok(browser)
    }

    /// Sends one of the protocol's commands, and returns its result.
    pub fn call(&mut self, method: &str, parameters: Value) -> Result<Value> {
        self.sent += 1;
        let mut command = json!({"id": self.sent, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        self.commands.write_all(format!("{command}\0").as_bytes())?;
        loop {
            let mut message = self.receive().with_context(|| format!("in {method}"))?;
            if message["id"] == self.sent {
                ensure!(message["error"].is_null(), "{method}: {}", message["error"]);
                return Ok(message["result"].take());
            }
        }
    }

    fn receive(&mut self) -> Result<Value> {
        let Ok(message) = self.messages.recv_timeout(TIMEOUT) else {
            let log = fs::read_to_string(self.group.folder().join("log"))?;
            bail!("the browser does not answer:\n{log}");
        };
        let message: Value = serde_json::from_slice(&message)?;
        self.has_loaded |= message["method"] == "Page.loadEventFired";
        ensure!(
            message["method"] != "Runtime.exceptionThrown",
            "the page's script has failed: {message}"
        );
        Ok(message)
    }

    /// Loads `address` afresh, as from the address bar.
    pub fn open(&mut self, address: &str) -> Result<()> {
        self.has_loaded = false;
        let outcome = self.call("Page.navigate", json!({"url": address}))?;
        ensure!(outcome["errorText"].is_null(), "{address}: {outcome}");
        while !self.has_loaded {
            self.receive()?;
        }
        Ok(())
    }

    /// Gives the window this `width`. Under 600 px it is a phone's.
    pub fn resize(&mut self, width: u32) -> Result<()> {
        let window =
            json!({"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": width < 600});
        self.call("Emulation.setDeviceMetricsOverride", window)
            .map(drop)
    }

    /// The value of a JavaScript `expression`, or of the promise that it gives.
    pub fn value(&mut self, expression: &str) -> Result<Value> {
        let request =
            json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        let mut outcome = self.call("Runtime.evaluate", request)?;
        let exception = &outcome["exceptionDetails"];
        ensure!(exception.is_null(), "{expression}: {exception}");
        Ok(outcome["result"]["value"].take())
    }

    /// Waits until a JavaScript `condition` holds.
    pub fn wait(&mut self, condition: &str) -> Result<()> {
        let test = format!("Boolean({condition})");
        let waited = eventually(condition, || Ok((self.value(&test)? == true).then_some(())));
        waited.or_else(|error| {
            let page = self.text("body")?;
            Err(error.context(format!("the page shows:\n{page}")))
        })
    }

    /// The text that the first element to match `selector` shows. It is empty if there is none.
    pub fn text(&mut self, selector: &str) -> Result<String> {
        let text = self.value(&format!("document.querySelector({selector:?})?.innerText"))?;
        Ok(text.as_str().unwrap_or_default().to_owned())
    }

    /// Waits until that element shows `text`.
    pub fn expect(&mut self, selector: &str, text: &str) -> Result<()> {
        self.wait(&format!(
            "document.querySelector({selector:?})?.innerText.includes({text:?})"
        ))
    }

    /// Scrolls to that element, and clicks on its middle.
    pub fn click(&mut self, selector: &str) -> Result<()> {
        let mut event = self.value(&format!(
            "{{ const element = document.querySelector({selector:?});
               element.scrollIntoView({{ block: 'center' }});
               const box = element.getClientRects()[0];
               ({{ x: box.x + box.width / 2, y: box.y + box.height / 2, button: 'left', clickCount: 1 }}) }}"
        ))?;
        for kind in ["mousePressed", "mouseReleased"] {
            event["type"] = kind.into();
            self.call("Input.dispatchMouseEvent", event.clone())?;
        }
        Ok(())
    }

    /// Presses a `key`, and lets it go.
    pub fn press(&mut self, key: Key) -> Result<()> {
        let (code, text) = match key {
            Key::Tab => (9, ""),
            Key::Enter => (13, "\r"),
        };
        for kind in ["keyDown", "keyUp"] {
            let event = json!({"type": kind, "key": format!("{key:?}"), "windowsVirtualKeyCode": code, "text": text});
            self.call("Input.dispatchKeyEvent", event)?;
        }
        Ok(())
    }

    /// Presses Tab until the element that matches `selector` has the focus.
    pub fn tab_to(&mut self, selector: &str) -> Result<()> {
        for _ in 0..100 {
            if self.has_focus(selector)? {
                return Ok(());
            }
            self.press(Key::Tab)?;
        }
        bail!("the keyboard does not reach {selector}")
    }

    /// Whether the element with the focus matches `selector`.
    pub fn has_focus(&mut self, selector: &str) -> Result<bool> {
        Ok(self.value(&format!("document.activeElement.matches({selector:?})"))? == true)
    }

    /// Types `text` into whatever has the focus.
    pub fn write(&mut self, text: &str) -> Result<()> {
        self.call("Input.insertText", json!({"text": text}))
            .map(drop)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // These fail only if it has ended already. The group ends its children.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
