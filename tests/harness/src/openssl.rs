//! OpenSSL's command, which makes certificates as an operator would, and checks what rustls and ring do.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use bartizan_fetch::host;

/// Runs it in `folder` with these `words` and this `input`, and returns its output.
pub fn run(folder: &Path, words: &str, input: &[u8]) -> Result<Vec<u8>> {
    let mut child = host::tool("openssl", "openssl")?
        .current_dir(folder)
        .args(words.split_whitespace())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    child.stdin.take().expect("it is piped").write_all(input)?;
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "openssl {words}: {complaint}");
    Ok(output.stdout)
}

fn request(folder: &Path, name: &str, more: &str) -> Result<()> {
    let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key");
    let words = format!("req -x509 {key} -subj /CN={name} -out {name}.pem {more}");
    run(folder, &words, &[]).map(drop)
}

/// Makes `NAME.pem`, which signs itself, and `NAME.key`.
pub fn authority(folder: &Path, name: &str) -> Result<()> {
    request(folder, name, "")
}

/// Makes `NAME.pem` for a server at the IP `address`, signed by `authority`, and `NAME.key`.
pub fn certificate(folder: &Path, name: &str, address: &str, authority: &str) -> Result<()> {
    let extensions =
        format!("-addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE");
    let more = format!("-CA {authority}.pem -CAkey {authority}.key {extensions}");
    request(folder, name, &more)
}
