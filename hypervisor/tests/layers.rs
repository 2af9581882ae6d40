//! The hypervisor's folders import one way, in the order in which `lib.rs` declares them.

use std::fs;
use std::path::{Path, PathBuf};

/// The files of the module at `path`, but for its tests.
fn files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.with_extension("rs")];
    }
    let entries = fs::read_dir(path)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let code = entries.filter(|path| path.file_stem().unwrap() != "tests");
    let rust = code.filter(|path| path.is_dir() || path.extension().unwrap() == "rs");
    rust.flat_map(|path| files(&path)).collect()
}

/// The top-level modules that `text` names by a path from the crate's root, outside its comments
/// and its own tests.
fn imports(text: &str) -> Vec<String> {
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = text
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    let code = String::from_iter(lines);
    let name = |path: &str| {
        let is_word = |c: &char| c.is_alphanumeric() || *c == '_';
        String::from_iter(path.trim_start().chars().take_while(is_word))
    };
    let paths = code.split("crate::").skip(1);
    let names = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(list) => list
            .split('}')
            .next()
            .unwrap()
            .split(',')
            .map(name)
            .collect(),
        None => vec![name(path)],
    });
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn the_scan_finds_each_form_of_import() {
    let text = "use crate::a::{X, Y};\nuse crate::{b, c::Z};\n// crate::d\nlet _ = crate::e::f();";
    assert_eq!(imports(text), ["a", "b", "c", "e"]);
}

#[test]
fn a_module_imports_only_those_that_are_declared_before_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let declared = root
        .lines()
        .filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';'));
    let layers = Vec::from_iter(declared);
    assert_eq!(
        [layers.first(), layers.last()],
        [Some(&"ids"), Some(&"testing")]
    );
    for (level, layer) in layers.iter().enumerate() {
        for file in files(&source.join(layer)) {
            for import in imports(&fs::read_to_string(&file).unwrap()) {
                let is_below = layers[..=level].contains(&import.as_str());
                assert!(is_below, "{} imports `{import}`", file.display());
            }
        }
    }
}
