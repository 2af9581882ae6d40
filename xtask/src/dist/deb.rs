//! The proxy's Debian package. `proxy/debian` has the parts that are not worked out here.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use bartizan_process::command;
use bartizan_workspace as workspace;

use super::{COMPLETIONS, git, manual_page, publish};

pub const NAME: &str = "bartizan-proxy";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAINTAINER: &str = "The Bartizan authors <maintainers@bartizan.example>";
const PROGRAM: &str = "usr/bin/bartizan-proxy";
const DOC: &str = "usr/share/doc/bartizan-proxy";

/// The files in `proxy` that start the program, and their places. They name it where an operator
/// would install it by hand.
pub const STARTERS: [(&str, &str); 3] = [
    (
        "bartizan-proxy.service",
        "usr/lib/systemd/system/bartizan-proxy.service",
    ),
    (
        "bartizan-shut.service",
        "usr/lib/systemd/system/bartizan-shut.service",
    ),
    (
        "90-bartizan.rules",
        "usr/lib/udev/rules.d/90-bartizan.rules",
    ),
];
/// Those that are copied as they are.
const COPIES: [(&str, &str); 6] = [
    ("openapi.json", "usr/share/bartizan-proxy/openapi.json"),
    (
        "prometheus/alerts.yml",
        "usr/share/bartizan-proxy/alerts.yml",
    ),
    (
        "debian/sysusers.conf",
        "usr/lib/sysusers.d/bartizan-proxy.conf",
    ),
    ("debian/postinst", "DEBIAN/postinst"),
    ("debian/postrm", "DEBIAN/postrm"),
    ("debian/prerm", "DEBIAN/prerm"),
];

/// The package's files, before they are packed.
struct Tree(PathBuf);

impl Tree {
    fn put(&self, path: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap_or(&self.0))?;
        fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Makes `PATH.gz`.
    fn put_compressed(&self, path: &str, text: String) -> Result<()> {
        self.put(path, text)?;
        self.run("gzip", &["-9", "--no-name", path]).map(drop)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut tool = Command::new(program);
        command::output(tool.current_dir(&self.0).env("LC_ALL", "C").args(arguments))
    }
}

/// Packs the program `proxy`, and returns the package's path.
pub fn build(proxy: &Path) -> Result<PathBuf> {
    let stage = tempfile::tempdir()?;
    let tree = Tree(stage.path().join("root"));
    tree.put(PROGRAM, fs::read(proxy)?)?;
    tree.run("strip", &["--remove-section=.comment", PROGRAM])?;
    for (file, path) in STARTERS {
        let text = source(&format!("proxy/{file}"))?;
        tree.put(path, text.replace("/usr/local/bin/", "/usr/bin/"))?;
    }
    for (file, path) in COPIES {
        tree.put(path, source(&format!("proxy/{file}"))?)?;
    }
    for (shell, path) in COMPLETIONS {
        // Debian keeps `site-functions` for the machine's owner.
        let path = path.replace("site-functions", "vendor-completions");
        let script = command::output(Command::new(proxy).args(["completions", shell]))?;
        tree.put(&format!("usr/{}", path.replace("{}", NAME)), script)?;
    }
    add_documents(&tree, proxy)?;

    let architecture = tree.run("dpkg", &["--print-architecture"])?;
    let architecture = architecture.trim();
    add_control(&tree, architecture)?;
    // Whatever the umask is.
    tree.run("chmod", &["-R", "u=rwX,go=rX,a-s", "."])?;
    let scripts = ["DEBIAN/postinst", "DEBIAN/postrm", "DEBIAN/prerm"];
    tree.run("chmod", &[&["755", PROGRAM][..], &scripts].concat())?;

    let staged = stage.path().join("package.deb");
    let mut pack = Command::new("dpkg-deb");
    pack.env("SOURCE_DATE_EPOCH", last_commit("%ct")?);
    pack.args(["--root-owner-group", "-Zxz", "--build"]);
    command::output(pack.arg(&tree.0).arg(&staged))?;
    publish(&staged, &format!("{NAME}_{VERSION}_{architecture}.deb"))
}

fn add_documents(tree: &Tree, proxy: &Path) -> Result<()> {
    // The manual keeps its paths, and so the links between its pages.
    for file in git(&["ls-files", "README.md", "SECURITY.md", "docs"])?.lines() {
        let bytes = fs::read(workspace::root().join(file));
        let bytes = bytes.with_context(|| format!("cannot read {file}"))?;
        tree.put(&format!("{DOC}/{file}"), bytes)?;
    }
    let page = manual_page::of(proxy, &last_commit("%cs")?)?;
    tree.put_compressed(&format!("usr/share/man/man1/{NAME}.1"), page)?;
    tree.put_compressed(&format!("{DOC}/NEWS"), source("CHANGELOG.md")?)?;
    let changelog = format!(
        "{NAME} ({VERSION}) unstable; urgency=medium\n\n  \
         * Built from commit {}. NEWS.gz says what has changed.\n\n -- {MAINTAINER}  {}\n",
        last_commit("%h")?,
        last_commit("%cD")?,
    );
    tree.put_compressed(&format!("{DOC}/changelog"), changelog)?;
    let copyright = source("proxy/debian/copyright")?
        .replace("@MIT@", source("LICENSE-MIT")?.trim())
        .replace("@CRATES@", &crates()?);
    tree.put(&format!("{DOC}/copyright"), copyright)
}

/// The other projects' crates that the program is built from, each on a line with its licence.
fn crates() -> Result<String> {
    let mut tree = workspace::cargo("tree");
    tree.args([
        "--locked",
        "--package",
        NAME,
        "--edges=normal,no-proc-macro",
    ]);
    let listed = command::output(tree.args(["--prefix=none", "--format=  {p}: {l}"]))?;
    let lines = listed.lines().map(|line| line.trim_end_matches(" (*)"));
    let others = BTreeSet::from_iter(lines.filter(|line| !line.starts_with("  bartizan-")));
    Ok(Vec::from_iter(others).join("\n"))
}

fn add_control(tree: &Tree, architecture: &str) -> Result<()> {
    let listed = tree.run("find", &["usr", "-type", "f"])?;
    let files = Vec::from_iter(BTreeSet::from_iter(listed.lines()));
    tree.put("DEBIAN/md5sums", tree.run("md5sum", &files)?)?;
    let mut kibibytes = 0;
    for file in files {
        kibibytes += tree.0.join(file).metadata()?.len().div_ceil(1024);
    }
    let control = source("proxy/debian/control")?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@MAINTAINER@", MAINTAINER)
        .replace("@SIZE@", &kibibytes.to_string())
        .replace("@LIBRARIES@", &libraries(tree)?);
    tree.put("DEBIAN/control", control)
}

/// The packages that the program is linked with. The C library's version is the builder's, at most.
fn libraries(tree: &Tree) -> Result<String> {
    let headers = tree.run("objdump", &["--private-headers", PROGRAM])?;
    let versions = headers.split_whitespace().filter_map(|word| {
        let minor = word.strip_prefix("GLIBC_2.")?.split('.').next()?;
        minor.parse::<u32>().ok()
    });
    let minor = versions.max().context("it names no version of glibc")?;
    let mut packages = BTreeSet::new();
    let lines = headers.lines();
    for library in lines.filter_map(|line| line.trim().strip_prefix("NEEDED")) {
        packages.insert(match library.trim() {
            "libgcc_s.so.1" => "libgcc-s1".into(),
            "libc.so.6" | "libm.so.6" | "ld-linux-x86-64.so.2" | "ld-linux-aarch64.so.1" => {
                format!("libc6 (>= 2.{minor})")
            }
            other => bail!("the proxy needs {other}, whose package is not known"),
        });
    }
    Ok(Vec::from_iter(packages).join(", "))
}

fn source(path: &str) -> Result<String> {
    fs::read_to_string(workspace::root().join(path)).with_context(|| format!("cannot read {path}"))
}

/// Every date comes from the last commit, so that building it again gives the same package.
fn last_commit(format: &str) -> Result<String> {
    let line = git(&["log", "-1", &format!("--format={format}")])?;
    Ok(line.trim().to_owned())
}
