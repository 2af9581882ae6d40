//! Finds the packages of the kernel that a series names.
//!
//! No version or code name is written here. Debian's own aliases, such as `stable`, say where to
//! look, and they move on with each release.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use bartizan_pack::{Flavour, Origin, Series};
use bartizan_process::progress;

use super::Package;
use super::apt::{Apt, Destination, Listed};
use super::mirror::Mirror;

/// Where a version is looked for, in this order. The first group that has it gives its newest
/// package. So a release's own kernel wins over a rebuild for the release before, and the usual
/// kernels are found without the lists of every suite.
const PLACES: [&[&str]; 4] = [
    &["stable"],
    &["oldstable"],
    &["oldoldstable"],
    &["stable-backports", "testing", "unstable"],
];

const IMAGE: &str = "linux-image";

/// The package of the kernel's image, and then any others that hold parts of that kernel.
pub fn resolve(series: &str) -> Result<Vec<Package>> {
    let Series { origin, flavour } = Series::parse(series)?;
    let mut suites = Suites {
        mirror: Mirror::find()?,
        read: BTreeMap::new(),
    };
    let groups = match &origin {
        Origin::Suite(suite) => vec![std::slice::from_ref(suite)],
        Origin::Version(_) => PLACES.to_vec(),
    };
    let choose = |listed: &[Listed]| match origin {
        Origin::Suite(_) => default_image(listed, flavour).cloned(),
        Origin::Version(version) => {
            let wanted = |image: &&Listed| series_of(image) == Some((version, flavour));
            newest(listed.iter().filter(wanted)).cloned()
        }
    };
    for group in groups {
        let mut listed = Vec::new();
        for suite in group {
            listed.extend(suites.kernels(suite)?);
        }
        if let Some(image) = choose(&listed)
            && suites.has_withdrawn(group[0], &image.package)?
        {
            let Package { name, .. } = image.package;
            let text = format_args!(
                "Debian has withdrawn {name} with the rest of that release's security fixes. \
                 debian:{series} is its last point release's kernel, and gets no more fixes"
            );
            progress("Warning", text);
            listed.retain(|listed| !listed.package.is_security_fix());
        }
        if let Some(packages) = choose(&listed).and_then(|image| with_parts(&listed, &image)) {
            return Ok(packages);
        }
    }
    Err(anyhow!("Debian has no such kernel. {}", suites.offer()?))
}

/// The package that holds the source of the kernel that `suite` installs.
pub fn source(suite: &str) -> Result<Package> {
    let code_name = Mirror::find()?.code_name(suite)?;
    let code_name = code_name.with_context(|| format!("Debian has no suite {suite}"))?;
    let listed = Apt::open(&code_name, Destination::Guest)?.starting_with("linux-source")?;
    let source = stood_for(&listed, "linux-source", "linux-source-");
    Ok(source.context("the suite has none")?.package.clone())
}

/// The suites whose lists have been read, by the names that they were asked for.
struct Suites {
    mirror: Mirror,
    read: BTreeMap<String, Option<(String, Vec<Listed>)>>,
}

impl Suites {
    /// The kernel packages of `suite`. One that has left the mirror has none.
    fn kernels(&mut self, suite: &str) -> Result<Vec<Listed>> {
        if !self.read.contains_key(suite) {
            let read = |code_name: String| {
                let apt = Apt::open(&code_name, Destination::Guest)?;
                let mut listed = Vec::new();
                for prefix in [IMAGE, "linux-binary-", "linux-modules-", "linux-base-"] {
                    listed.extend(apt.starting_with(prefix)?);
                }
                // A suite keeps the names of superseded kernels for longer than their parts.
                let all = listed.clone();
                listed.retain(|image| {
                    series_of(image).is_none() || with_parts(&all, image).is_some()
                });
                anyhow::Ok((code_name, listed))
            };
            let found = self.mirror.code_name(suite)?.map(read).transpose()?;
            self.read.insert(suite.to_owned(), found);
        }
        let found = self.read[suite].as_ref();
        Ok(found.map(|(_, listed)| listed.clone()).unwrap_or_default())
    }

    /// Whether `package` has gone because the support of `suite` has ended. Debian then removes its
    /// security fixes and leaves their lists. In a newer release, a fix that is missing is a fault
    /// of the mirror, and no reason to take an older kernel.
    fn has_withdrawn(&self, suite: &str, package: &Package) -> Result<bool> {
        Ok(package.is_security_fix()
            && package.fetch()?.is_none()
            && self.mirror.code_name(suite)? == self.mirror.code_name("oldoldstable")?)
    }

    /// Says which names would have worked.
    fn offer(&mut self) -> Result<String> {
        let mut versions = BTreeMap::<_, BTreeSet<_>>::new();
        let mut suites = Vec::new();
        for suite in PLACES.concat() {
            let listed = self.kernels(suite)?;
            for (version, flavour) in listed.iter().filter_map(series_of) {
                let key = (numbers(version), version.to_owned());
                versions.entry(key).or_default().insert(flavour);
            }
            let default = default_image(&listed, Flavour::Plain).and_then(series_of);
            if let (Some((code_name, _)), Some((version, _))) = (&self.read[suite], default) {
                suites.push(format!("\n  {code_name} or {suite}, which has {version}"));
            }
        }
        ensure!(
            !suites.is_empty(),
            "{} has no Debian suite with a kernel: {}",
            self.mirror.main,
            Mirror::remedy()
        );
        let versions = versions.iter().map(|((_, version), flavours)| {
            let names = flavours.iter().map(|f| format!("{version}{}", f.ending()));
            format!("\n  {}", Vec::from_iter(names).join(", "))
        });
        let choices = String::from_iter(versions.chain(suites));
        Ok(format!("After `debian:` write one of:{choices}"))
    }
}

/// The version and flavour of a package such as `linux-image-6.12.9+deb13-rt-arm64`. Metapackages,
/// such as `linux-image-6.12-arm64`, and unsigned or debugging builds have none.
fn series_of(image: &Listed) -> Option<(&str, Flavour)> {
    let release = image.package.name.strip_prefix(IMAGE)?.strip_prefix('-')?;
    let has_ending = |flavour: &Flavour| release.ends_with(flavour.package_ending());
    let flavour = Flavour::ALL.into_iter().find(has_ending)?;
    let (second_dot, _) = release.match_indices('.').nth(1)?;
    Some((&release[..second_dot], flavour))
}

/// The image that a suite's metapackage installs.
fn default_image(listed: &[Listed], flavour: Flavour) -> Option<&Listed> {
    let metapackage = format!("{IMAGE}{}", flavour.package_ending());
    stood_for(listed, &metapackage, IMAGE)
}

/// The dependency of `metapackage` whose name starts with `prefix`.
fn stood_for<'a>(listed: &'a [Listed], metapackage: &str, prefix: &str) -> Option<&'a Listed> {
    let called = |name: &str| newest(listed.iter().filter(|other| other.package.name == name));
    let mut depends = called(metapackage)?.depends.iter();
    called(depends.find(|name| name.starts_with(prefix))?)
}

/// Since 6.19 Debian has split a kernel into packages whose names all end in its release. `None` if
/// one of them is not listed.
fn with_parts(listed: &[Listed], image: &Listed) -> Option<Vec<Package>> {
    let Package { name, version, .. } = &image.package;
    let release = &name[IMAGE.len()..];
    // An image that is not split depends on a `linux-base-` too, which has nothing that boots.
    let is_split = image.depends.contains(&format!("linux-binary{release}"));
    let parts = (image.depends.iter()).filter(|part| is_split && part.ends_with(release));
    let find = |part: &String| {
        let mut others = listed.iter().map(|other| &other.package);
        others.find(|other| other.name == *part && other.version == *version)
    };
    let packages = std::iter::once(Some(&image.package)).chain(parts.map(find));
    packages.map(|package| package.cloned()).collect()
}

fn newest<'a>(listed: impl Iterator<Item = &'a Listed>) -> Option<&'a Listed> {
    listed.max_by_key(|listed| numbers(&listed.package.version))
}

/// The numbers in a kernel's version, which are enough to order it.
fn numbers(version: &str) -> Vec<u64> {
    let runs = version.split(|c: char| !c.is_ascii_digit());
    runs.filter_map(|digits| digits.parse().ok()).collect()
}
