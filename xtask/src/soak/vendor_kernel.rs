//! Builds a kernel such as a board's vendor ships, from Debian's source: with no BTF, no list of its
//! variables, and its drivers built in.
//!
//! The build takes about half an hour of one core, so its results are kept in the cache. It needs no
//! root, since a tool that is not installed is unpacked there too.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use bartizan_fetch::{cache, debian, host};
use bartizan_process::{command, progress};
use sha2::{Digest, Sha256};

const SUITE: &str = "trixie";
const CONFIG: &str = include_str!("vendor_kernel.config");
const DEVICE_TREE: &str = "broadcom/bcm2711-rpi-4-b.dtb";
/// What Linux's build runs besides the C compiler that Rust needs anyway, and each one's package.
const TOOLS: [(&str, &str); 8] = [
    ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
    ("bc", "bc"),
    ("bison", "bison"),
    ("flex", "flex"),
    ("m4", "m4"),
    ("make", "make"),
    ("pahole", "pahole"),
    ("xz", "xz-utils"),
];

/// What a build leaves.
pub struct Vendor {
    /// The kernel and its modules, as `--kernel` takes them.
    pub package: PathBuf,
    /// The plain `Image`.
    pub image: PathBuf,
    /// The ELF file, with DWARF.
    pub vmlinux: PathBuf,
    /// The raw BTF that `pahole` makes of it.
    pub btf: PathBuf,
}

impl Vendor {
    fn within(folder: &Path) -> Self {
        Self {
            package: folder.join("package"),
            image: folder.join("Image"),
            vmlinux: folder.join("vmlinux"),
            btf: folder.join("vmlinux.btf"),
        }
    }
}

/// The kernel for today's source and configuration, which is built unless the cache has it.
pub fn build() -> Result<Vendor> {
    let archive = debian::linux_source(SUITE)?;
    // The archive's place in the cache names its version.
    let version = archive
        .strip_prefix(bartizan_workspace::cache_dir()?)?
        .to_string_lossy();
    let digest = Sha256::digest([&version, CONFIG].join("\n"));
    let name = format!("vendor-kernel_{}", hex::encode(&digest[..8]));
    let folder = cache::entry(&name, |into| {
        progress(
            "Building",
            "a vendor's kernel, in about 30 minutes of one core",
        );
        let tree = Tree::new(into.join("source"))?;
        tree.unpack(&archive)?;
        tree.configure()?;
        tree.compile(&Vendor::within(into))?;
        Ok(fs::remove_dir_all(tree.root)?)
    });
    Ok(Vendor::within(
        &folder.context("cannot build a vendor's kernel")?,
    ))
}

/// Linux's source, and the environment in which its build finds [`TOOLS`].
struct Tree {
    root: PathBuf,
    environment: Vec<(&'static str, OsString)>,
}

impl Tree {
    fn new(root: PathBuf) -> Result<Self> {
        let mut folders = Vec::new();
        let mut libraries = Vec::new();
        let mut environment = Vec::new();
        for (program, package) in TOOLS {
            let tool = host::tool(program, package)?;
            let path = Path::new(tool.get_program());
            let folder = path.parent().context("a tool has no folder")?;
            folders.push(folder.to_owned());
            let own = tool.get_envs().filter(|(key, _)| *key == "LD_LIBRARY_PATH");
            libraries.extend(
                own.filter_map(|(_, value)| value)
                    .flat_map(env::split_paths),
            );
            // Unless they are told, Bison and Flex look for these where Debian installs them.
            match program {
                "bison" => {
                    environment.push(("BISON_PKGDATADIR", folder.join("../share/bison").into()))
                }
                "m4" => environment.push(("M4", path.into())),
                _ => {}
            }
        }
        folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        environment.push(("PATH", env::join_paths(folders)?));
        environment.push(("LD_LIBRARY_PATH", env::join_paths(libraries)?));
        Ok(Self { root, environment })
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.root)
            .envs(self.environment.clone());
        command
    }

    fn make(&self) -> Command {
        let mut make = self.command("make");
        make.args(["-s", "ARCH=arm64", "CROSS_COMPILE=aarch64-linux-gnu-"]);
        make
    }

    fn unpack(&self, archive: &Path) -> Result<()> {
        fs::create_dir(&self.root)?;
        command::shown(
            self.command("tar")
                .args(["--strip-components=1", "-xf"])
                .arg(archive),
        )
    }

    fn configure(&self) -> Result<()> {
        fs::write(self.root.join("vendor.config"), CONFIG)?;
        command::shown(
            self.make()
                .args(["KCONFIG_ALLCONFIG=vendor.config", "alldefconfig"]),
        )?;
        // Kconfig drops an option that it no longer knows, or whose needs are not met, without a word.
        let chosen = fs::read_to_string(self.root.join(".config"))?;
        let settings = CONFIG.lines().filter(|line| line.starts_with("CONFIG_"));
        for (option, wanted) in settings.filter_map(|line| line.split_once('=')) {
            let value = |line| str::strip_prefix(line, option)?.strip_prefix('=');
            let value = chosen.lines().find_map(value).unwrap_or("n");
            ensure!(
                value == wanted,
                "Kconfig made {option}={value}, and not {wanted}"
            );
        }
        Ok(())
    }

    fn compile(&self, results: &Vendor) -> Result<()> {
        let jobs = format!("-j{}", thread::available_parallelism()?);
        command::shown(self.make().args([&jobs, "Image", "modules", DEVICE_TREE]))?;
        // Like Debian's packages, this one leaves `depmod` to whoever installs it.
        let mut install = self.make();
        install.env("INSTALL_MOD_PATH", &results.package);
        command::shown(install.args(["INSTALL_MOD_STRIP=1", "DEPMOD=true", "modules_install"]))?;

        let release = fs::read_to_string(self.root.join("include/config/kernel.release"))?;
        let release = release.trim();
        let package = &results.package;
        fs::remove_file(package.join(format!("lib/modules/{release}/build")))?;
        for (from, to) in [
            ("vmlinux", results.vmlinux.clone()),
            ("arch/arm64/boot/Image", results.image.clone()),
            (
                "arch/arm64/boot/Image",
                package.join(format!("boot/vmlinuz-{release}")),
            ),
            (
                &format!("arch/arm64/boot/dts/{DEVICE_TREE}"),
                package.join(format!("usr/lib/linux-image-{release}/{DEVICE_TREE}")),
            ),
        ] {
            fs::create_dir_all(to.parent().context("a result has no folder")?)?;
            fs::copy(self.root.join(from), to)?;
        }
        let mut pahole = self.command("pahole");
        command::shown(
            pahole
                .arg("--btf_encode_detached")
                .arg(&results.btf)
                .arg("vmlinux"),
        )
    }
}
