//! `enrol`: adds devices to a proxy's file, and copies their keys beside it.
//!
//! It only appends, so the operator's comments and order stay. The file changes last, and only if
//! every new entry is sound.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write as _;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bartizan_files::Draft;
use bartizan_keys::name::{MAX_NAME, check_name};
use bartizan_keys::proxy_key::{Error, Keys, MAX_FILE as MAX_KEY_FILE};
use bartizan_proxy::config::{Config, DeviceEntry, File, Ungated, device_of, read_text};
use bartizan_proxy_api::parse_label;
use nix::unistd::{Group, geteuid, syncfs};
use toml::Value;

/// Where the keys go, beside the file.
const KEYS: &str = "keys";
/// The group that the service runs in.
const SERVICE: &str = "bartizan";
const KEY_MODE: u32 = 0o640;
const LAST_VLAN: u16 = 4094;

#[derive(clap::Args)]
pub struct Arguments {
    /// The proxy's TOML file
    config: PathBuf,
    /// Each device's folder from `bartizan key provision`, or its proxy.key, or that as NAME.key
    #[arg(required = true, value_name = "DEVICE")]
    devices: Vec<PathBuf>,
    /// Put them in this group, which is added if the file lacks it
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Give them this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// Their WireGuard interface [default: the tunnel that they were provisioned for]
    #[arg(long, value_name = "INTERFACE", group = "way")]
    tunnel: Option<String>,
    /// The port of one device, or the trunk of several
    #[arg(long, value_name = "INTERFACE", group = "way")]
    port: Option<String>,
    /// Give each the next VLAN of that trunk that is free, from this one on
    #[arg(long, value_name = "N", requires = "port")]
    first_vlan: Option<u16>,
    /// Only verify them
    #[arg(long, group = "way")]
    gate: Option<Ungated>,
    /// Give a device that is enrolled already another key, as after `bartizan key rotate`
    #[arg(long)]
    replace: bool,
}

/// One device's key file.
struct Key {
    name: String,
    bytes: Vec<u8>,
    /// `None` if it is revoked.
    keys: Option<Keys>,
}

impl Key {
    fn read(given: &Path) -> Result<Self> {
        let path = if given.is_dir() {
            given.join("proxy.key")
        } else {
            given.to_owned()
        };
        let path = std::path::absolute(path)?;
        let name = match path.file_name() {
            Some(name) if name == "proxy.key" => path.parent().and_then(Path::file_name),
            _ => path.file_stem(),
        };
        let name = name.unwrap_or_default().to_string_lossy().into_owned();
        let bytes =
            bartizan_files::read(&path, MAX_KEY_FILE).context("cannot read its key file")?;
        let keys = match Keys::decode(&bytes) {
            Err(Error::Revoked) => None,
            keys => Some(keys?),
        };
        check_name(&name, MAX_NAME)?;
        Ok(Self { name, bytes, keys })
    }
}

/// What is to be written.
#[derive(Default)]
struct Plan<'a> {
    tables: String,
    new: Vec<&'a Key>,
    replaced: Vec<(PathBuf, &'a Key)>,
    /// What the operator may not expect.
    notes: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let path = &arguments.config;
    let folder = path.parent().unwrap_or(Path::new(""));
    let read = |given: &PathBuf| {
        Key::read(given).with_context(|| format!("cannot enrol {}", given.display()))
    };
    let keys = arguments
        .devices
        .iter()
        .map(read)
        .collect::<Result<Vec<_>>>()?;

    let unusable = || format!("cannot use {}", path.display());
    let lock = fs::File::open(folder.join(".")).with_context(unusable)?;
    lock.lock().with_context(unusable)?;
    let text = read_text(path).with_context(unusable)?;
    let plan = arguments.plan(&keys, &File::parse(&text).with_context(unusable)?, folder)?;

    let mut made = Vec::new();
    if !plan.new.is_empty() {
        let added = add(path, folder, &(text + &plan.tables), &plan.new, &mut made);
        if added.is_err() {
            // They are copies, and no entry names them.
            made.iter().for_each(|copy| drop(fs::remove_file(copy)));
        }
        added.context("nothing was enrolled")?;
    }
    for (copy, key) in &plan.replaced {
        rewrite(copy, &key.bytes).with_context(|| format!("cannot write {}", copy.display()))?;
    }
    plan.notes.iter().for_each(|note| eprintln!("note: {note}"));
    let [new, replaced] = [plan.new.len(), plan.replaced.len()];
    let unchanged = keys.len() - new - replaced;
    let revoked = plan
        .replaced
        .iter()
        .filter(|it| it.1.keys.is_none())
        .count();
    let replaced_by = match revoked {
        0 => String::new(),
        count => format!(" ({count} revoked)"),
    };
    let advice = if new + replaced > 0 {
        "; now run `bartizan-proxy reload`"
    } else {
        ""
    };
    Ok(writeln!(
        io::stdout(),
        "{new} enrolled, {replaced} given another key file{replaced_by}, {unchanged} left as they were{advice}"
    )?)
}

impl Arguments {
    fn plan<'a>(&self, keys: &'a [Key], file: &File, folder: &Path) -> Result<Plan<'a>> {
        let mut plan = Plan::default();
        if let Some(group) = self
            .group
            .as_deref()
            .filter(|&it| !file.group.contains_key(it))
        {
            write!(plan.tables, "\n[group.{}]\n", bare(group))?;
            plan.notes.push(format!("the file had no group {group:?}"));
        }
        let neighbours = file
            .device
            .values()
            .filter(|device| device.port == self.port);
        let taken = BTreeSet::from_iter(neighbours.filter_map(|device| device.vlan));
        let mut vlans =
            (self.first_vlan.unwrap_or(1)..=LAST_VLAN).filter(|vlan| !taken.contains(vlan));
        let mut seen = BTreeSet::new();
        let holders = holders(file, folder);
        let mut unmoved = 0;
        for key in keys {
            let name = &key.name;
            ensure!(seen.insert(name), "{name} is named twice");
            let device = key.keys.as_ref().map(|keys| keys.device_public);
            if let Some((holder, copy)) = device.and_then(|device| holders.get(&device)) {
                ensure!(
                    !matches!(Keys::load(copy), Err(Error::Revoked)),
                    "{name} has an old copy of the key of {holder}, which is revoked"
                );
                ensure!(
                    *holder == name,
                    "the devices {holder:?} and {name:?} have the same key"
                );
            }
            match (file.device.get(name), &key.keys) {
                (Some(entry), _) => {
                    unmoved += usize::from(self.would_change(entry));
                    let copy = entry
                        .keys
                        .as_ref()
                        .with_context(|| format!("the entry of {name} has no usable `keys`"))?;
                    let copy = folder.join(copy);
                    if self.differs(&copy, key)? {
                        let tunnel = |keys: &Keys| keys.peer.as_ref().map(|it| it.tunnel.clone());
                        if let Some((old, new)) = Keys::load(&copy).ok().zip(key.keys.as_ref())
                            && tunnel(&old) != tunnel(new)
                        {
                            let way = tunnel(new)
                                .map_or("no tunnel".into(), |it| format!("the tunnel {it}"));
                            plan.notes
                                .push(format!("{name} now has {way}, so mend its entry"));
                        }
                        plan.replaced.push((copy, key));
                    }
                }
                (None, None) => {}
                (None, Some(keys)) => {
                    let vlan = self
                        .first_vlan
                        .map(|_| vlans.next().context("the trunk has too few VLANs left"));
                    plan.tables += &self.table(name, keys, vlan.transpose()?)?;
                    plan.new.push(key);
                }
            }
        }
        if unmoved > 0 {
            plan.notes.push(format!(
                "{unmoved} were enrolled already, and keep their group and labels; edit the file to change those"
            ));
        }
        Ok(plan)
    }

    /// Whether `entry` lacks the group or a label that is asked for.
    fn would_change(&self, entry: &DeviceEntry) -> bool {
        let lacks = |(key, value): &(_, _)| {
            entry.labels.as_ref().and_then(|labels| labels.get(key)) != Some(value)
        };
        self.group.is_some() && self.group != entry.group || self.label.iter().any(lacks)
    }

    /// Whether the proxy's `copy` is to give way to `key`. A revocation always goes through.
    fn differs(&self, copy: &Path, key: &Key) -> Result<bool> {
        let old = bartizan_files::read(copy, MAX_KEY_FILE).unwrap_or_default();
        let is_same = old == key.bytes || Keys::decode(&old).is_ok_and(|old| Some(old) == key.keys);
        let is_revocation = key.keys.is_none() && key.bytes.starts_with(&old);
        ensure!(
            is_same || is_revocation || old.is_empty() || self.replace,
            "{} is enrolled with another key; to give it this one, pass --replace",
            key.name
        );
        Ok(!is_same)
    }

    fn table(&self, name: &str, keys: &Keys, vlan: Option<u16>) -> Result<String> {
        let provisioned = keys.peer.as_ref().map(|peer| &peer.tunnel);
        let way = match (&self.port, self.gate, self.tunnel.as_ref().or(provisioned)) {
            (Some(port), ..) => format!("port = {}", quoted(port)),
            (_, Some(Ungated::None), _) => "gate = \"none\"".into(),
            (.., Some(tunnel)) => format!("tunnel = {}", quoted(tunnel)),
            _ => bail!("{name} has no tunnel, so give it --port, or --gate none"),
        };
        let mut lines = vec![
            format!("[device.{}]", bare(name)),
            format!("keys = \"{KEYS}/{name}.key\""),
            way,
        ];
        lines.extend(vlan.map(|vlan| format!("vlan = {vlan}")));
        lines.extend(
            self.group
                .iter()
                .map(|group| format!("group = {}", quoted(group))),
        );
        lines.extend(
            self.label
                .iter()
                .map(|(key, value)| format!("labels.{key} = {}", quoted(value))),
        );
        Ok(format!("\n{}\n", lines.join("\n")))
    }
}

/// The name and the key file of each enrolled device, by its public key.
fn holders<'a>(file: &'a File, folder: &Path) -> HashMap<[u8; 32], (&'a String, PathBuf)> {
    let holder = |(name, entry): (_, &DeviceEntry)| {
        let copy = folder.join(entry.keys.as_ref()?);
        Some((device_of(&copy)?, (name, copy)))
    };
    file.device.iter().filter_map(holder).collect()
}

fn quoted(text: &str) -> Value {
    text.into()
}

/// `name` as a key of TOML, where a dot would start another table.
fn bare(name: &str) -> String {
    let is_plain = !name.is_empty()
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_plain {
        name.into()
    } else {
        quoted(name).to_string()
    }
}

/// Copies the keys of the `new` devices, noting each file that is `made`, and gives `path` its `text`.
fn add(
    path: &Path,
    folder: &Path,
    text: &str,
    new: &[&Key],
    made: &mut Vec<PathBuf>,
) -> Result<()> {
    let file = File::parse(text)
        .context("the file's devices or groups are written so that none can be appended")?;
    let keys = folder.join(KEYS);
    make_folder(&keys).with_context(|| format!("cannot create {}", keys.display()))?;
    let group = keys.metadata()?.gid();
    for key in new {
        let copy = keys.join(format!("{}.key", key.name));
        // As an enrolment that was cut short leaves it.
        if bartizan_files::read(&copy, MAX_KEY_FILE).is_ok_and(|old| old == key.bytes) {
            continue;
        }
        let mut write = || {
            let mut file = fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&copy)?;
            made.push(copy.clone());
            fchown(&file, None, Some(group))?;
            file.set_permissions(Permissions::from_mode(KEY_MODE))?;
            file.write_all(&key.bytes)
        };
        write().with_context(|| format!("cannot create {}", copy.display()))?;
    }
    syncfs(fs::File::open(&keys)?)?;

    let mut config = Config::new(file, folder)?;
    let names = BTreeSet::from_iter(new.iter().map(|key| &key.name));
    config.rejected.retain(|entry| names.contains(&entry.name));
    config.require_sound_entries()?;
    rewrite(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a folder that the service can read, if it is missing.
fn make_folder(path: &Path) -> Result<()> {
    if !path.exists() {
        fs::create_dir(path)?;
        if let Some(group) = Group::from_name(SERVICE)?.filter(|_| geteuid().is_root()) {
            chown(path, None, Some(group.gid.as_raw()))?;
        }
        fs::set_permissions(path, Permissions::from_mode(0o750))?;
    }
    Ok(())
}

/// Replaces a file in one step, and keeps its owner and its mode.
fn rewrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = Draft::following_links(path, 0o600)?;
    let mut file = draft.file();
    file.write_all(bytes)?;
    let (owner, group, mode) = match path.metadata() {
        Ok(old) => (Some(old.uid()), old.gid(), old.mode()),
        Err(_) => (None, path.with_file_name(".").metadata()?.gid(), KEY_MODE),
    };
    fchown(file, owner, Some(group))?;
    file.set_permissions(Permissions::from_mode(mode))?;
    draft.stage()?.replace()
}
