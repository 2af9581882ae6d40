//! `bartizan payload`: signs, verifies and inspects the payloads of monitors.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, MAX_FILE, Name};
use bartizan_abi::signed;
use bartizan_keys::keyring::{CURRENT, Keyring};
use bartizan_keys::signing::SecretKey;
use bartizan_keys::stored::Public;
use bartizan_keys::trust::Trust;
use bartizan_loader::{Claims, is_development};
use bartizan_pack::{KERNEL_INTEGRITY, System, payload_image};
use bartizan_parts::{Sources, read_within};

use crate::output::{Kind, Outputs, Overwrite};

/// Far more than a payload with all its debugging information.
const MAX_ELF: u64 = 256 << 20;

/// What to do with a payload.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Sign and encrypt a payload, for a boot image or for the proxy to send
    #[command(group = clap::ArgGroup::new("keys").required(true))]
    Sign {
        /// The payload's ELF file, or `kernel-integrity`
        payload: PathBuf,
        /// A number above the version of every earlier payload of its name
        #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u64).range(1..))]
        version: u64,
        /// The key ring
        #[arg(long, value_name = "DIR", group = "keys")]
        ring: Option<PathBuf>,
        /// Use the development key, which a release refuses
        #[arg(long, group = "keys")]
        development: bool,
        /// The ring's key to sign with
        #[arg(long, value_name = "ID", default_value = CURRENT, conflicts_with = "development")]
        key: String,
        /// Where to write the result [default: the payload's path, ending in .payload]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Whether it may replace a file of another kind.
        #[command(flatten)]
        overwrite: Overwrite,
        /// Where `kernel-integrity` comes from.
        #[command(flatten)]
        firmware: Firmware,
    },
    /// Check a signed payload as a device would
    #[command(group = clap::ArgGroup::new("keys").required(true))]
    Verify {
        /// The signed payload
        file: PathBuf,
        /// Trust this ring's keys, as a release does
        #[arg(long, value_name = "DIR", group = "keys")]
        ring: Option<PathBuf>,
        /// Trust what this system does, and check that one of its monitors would take the payload
        #[arg(long, value_name = "FILE", group = "keys")]
        system: Option<PathBuf>,
        /// Trust only the development key
        #[arg(long, group = "keys")]
        development: bool,
        /// Where `kernel-integrity` comes from.
        #[command(flatten)]
        firmware: Firmware,
    },
    /// Print what a signed payload says about itself, which takes no key and proves nothing
    Inspect {
        /// The signed payload
        file: PathBuf,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
}

/// Where `kernel-integrity` comes from.
#[derive(clap::Args)]
pub struct Firmware {
    /// Take kernel-integrity from this folder of built programs, in place of building it
    #[arg(long, value_name = "DIR")]
    firmware: Option<PathBuf>,
}

impl Firmware {
    fn payload(&self, name: &str) -> Result<Vec<u8>> {
        let sources = Sources {
            firmware: self.firmware.clone(),
            ..Sources::default()
        };
        sources.payload(name)
    }
}

/// Runs the command.
pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Sign {
            payload,
            version,
            ring,
            key,
            output,
            overwrite,
            firmware,
            ..
        } => {
            let (key, fleet_key) = match ring.as_deref().map(Keyring::open).transpose()? {
                Some(ring) => (ring.secret_key(&key)?, ring.fleet_key()?),
                None => (SecretKey::development(), DEVELOPMENT_FLEET_KEY),
            };
            let file = key.seal(&image(&payload, &firmware)?, version, &fleet_key)?;
            let output = output.unwrap_or_else(|| payload.with_extension("payload"));
            let mut outputs = Outputs::new(overwrite);
            outputs.reads([payload].into_iter().chain(firmware.firmware));
            outputs.write_only(
                "Signed",
                &output,
                Kind::Signed(signed::purpose::PAYLOAD),
                &file,
            )
        }
        Command::Verify {
            file,
            ring,
            system,
            firmware,
            ..
        } => {
            let bytes = read_within(&file, MAX_FILE as u64)?;
            let verified = match (system, ring) {
                (Some(system), _) => System::load(system)?
                    .verify_payload(&bytes, |name| firmware.payload(name))
                    .map_err(anyhow::Error::from),
                (None, Some(ring)) => Trust::Release(Keyring::open(&ring)?)
                    .verify(&bytes)
                    .map_err(Into::into),
                (None, None) => Trust::Development(None).verify(&bytes).map_err(Into::into),
            };
            let verified = verified.with_context(|| format!("{} is refused", file.display()))?;
            let claims = verified.claims;
            let mut out = io::stdout().lock();
            let name = printable(&claims.name);
            let version = claims.version;
            writeln!(
                out,
                "{name} version {version} is signed by {}",
                signer(&claims)
            )?;
            if !verified.decrypted {
                writeln!(out, "it was not decrypted, since the fleet key is not here")?;
            }
            Ok(())
        }
        Command::Inspect { file, json } => inspect(&file, json),
    }
}

/// The start of the payload's memory.
fn image(payload: &Path, firmware: &Firmware) -> Result<Vec<u8>> {
    let elf = if payload.as_os_str().eq_ignore_ascii_case(KERNEL_INTEGRITY) {
        firmware.payload(KERNEL_INTEGRITY)?
    } else {
        read_within(payload, MAX_ELF)?
    };
    let name = payload.display();
    ensure!(
        !elf.starts_with(&signed::MAGIC),
        "{name} is signed already; sign its ELF file"
    );
    payload_image(&elf).with_context(|| format!("{name} is not a payload"))
}

fn inspect(path: &Path, json: bool) -> Result<()> {
    let file = read_within(path, MAX_FILE as u64)?;
    let claims = Claims::of(&file).with_context(|| format!("cannot inspect {}", path.display()))?;
    let damage = bartizan_loader::verify(&file, &[claims.signer]).err();
    let name = printable(&claims.name);
    let mut out = io::stdout().lock();
    if json {
        let object = serde_json::json!({
            "name": name,
            "version": claims.version,
            "reference_format": claims.reference_format,
            "length": claims.length,
            "signer": Public(claims.signer),
            "signer_id": Public(claims.signer).to_string(),
            "development": is_development(&claims.signer),
            "damage": damage.map(|why| why.to_string()),
        });
        return Ok(writeln!(out, "{object:#}")?);
    }
    let sound = "it fits; `bartizan payload verify` says whether the signer is trusted";
    for (label, value) in [
        ("name", name),
        ("version", claims.version.to_string()),
        ("reference", format!("format {}", claims.reference_format)),
        ("length", format!("{} bytes", claims.length)),
        ("signer", signer(&claims)),
        (
            "signature",
            damage.map_or(sound.into(), |why| format!("bad: {why}")),
        ),
    ] {
        writeln!(out, "{label:<11}{value}")?;
    }
    Ok(())
}

fn signer(claims: &Claims) -> String {
    if is_development(&claims.signer) {
        "the development key".into()
    } else {
        Public(claims.signer).to_string()
    }
}

/// Every byte but the padding, in a form that cannot drive a terminal.
fn printable(name: &Name) -> String {
    let length = name
        .iter()
        .rposition(|&byte| byte != 0)
        .map_or(0, |last| last + 1);
    name[..length].escape_ascii().to_string()
}
