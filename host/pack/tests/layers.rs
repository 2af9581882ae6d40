//! The crate's modules import one way: `model`, `read`, `plan`, `emit`, in the order in which
//! `lib.rs` declares them, and with no circle among the files of a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The files and folders in `folder`, but for its tests.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| name(path) != "tests").collect()
}

fn name(path: &Path) -> String {
    path.file_stem().unwrap().to_str().unwrap().to_owned()
}

/// `path`, and everything below it.
fn descendants(path: &Path) -> Vec<PathBuf> {
    let mut found = vec![path.to_owned()];
    if path.is_dir() {
        found.extend(entries(path).iter().flat_map(|entry| descendants(entry)));
    }
    found
}

/// The names that follow `prefix` in the paths of `text`, outside its comments and its own tests.
fn imports(text: &str, prefix: &str) -> Vec<String> {
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = text.lines().map(str::trim);
    let code = String::from_iter(lines.filter(|line| !line.starts_with("//")));
    let first_word = |path: &str| {
        let is_word = |c: &char| c.is_alphanumeric() || *c == '_';
        String::from_iter(path.trim_start().chars().take_while(is_word))
    };
    let mut names = Vec::new();
    for path in code.split(prefix).skip(1) {
        match path.strip_prefix('{') {
            Some(list) => names.extend(list.split('}').next().unwrap().split(',').map(first_word)),
            None => names.push(first_word(path)),
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// What the module at `path` imports from the folder that holds it.
fn imports_from_parent(path: &Path) -> BTreeSet<String> {
    let parent = path.parent().unwrap().strip_prefix(source()).unwrap();
    let absolute = format!("crate::{}::", parent.to_str().unwrap().replace('/', "::"));
    let root = if path.is_dir() {
        path.join("mod.rs")
    } else {
        path.to_owned()
    };
    let mut names = BTreeSet::from_iter(imports(&fs::read_to_string(root).unwrap(), "super::"));
    for file in descendants(path).iter().filter(|file| file.is_file()) {
        names.extend(imports(&fs::read_to_string(file).unwrap(), &absolute));
    }
    names.remove(&name(path));
    names
}

/// The modules that are left once each that imports nothing which is left has been taken away.
fn tangled(mut graph: BTreeMap<String, BTreeSet<String>>) -> Vec<String> {
    while let Some(leaf) = graph.iter().find(|(_, imports)| imports.is_empty()) {
        let leaf = leaf.0.clone();
        graph.remove(&leaf);
        for imports in graph.values_mut() {
            imports.remove(&leaf);
        }
    }
    graph.into_keys().collect()
}

#[test]
fn the_scan_finds_each_form_of_import() {
    let text = "use crate::a::{X, Y};\nuse crate::{b, c::Z};\n// crate::d\nlet _ = crate::e::f();";
    assert_eq!(imports(text, "crate::"), ["a", "b", "c", "e"]);
}

#[test]
fn the_search_finds_a_circle_and_nothing_else() {
    let module = |(name, imports): (&str, &str)| {
        let imports = imports.split_whitespace().map(str::to_owned);
        (name.to_owned(), imports.collect())
    };
    let graph = [("a", ""), ("b", "a"), ("c", "b d"), ("d", "c")];
    assert_eq!(tangled(graph.map(module).into()), ["c", "d"]);
}

#[test]
fn a_module_imports_only_those_that_are_declared_before_it() {
    let root = fs::read_to_string(source().join("lib.rs")).unwrap();
    let lines = root.lines().map(|line| line.trim_start_matches("pub "));
    let layers =
        Vec::from_iter(lines.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')));
    assert!(layers.ends_with(&["model", "read", "plan", "emit", "system", "tests"]));

    for module in entries(&source()).iter().filter(|path| name(path) != "lib") {
        let level = layers
            .iter()
            .position(|layer| *layer == name(module))
            .unwrap();
        for file in descendants(module).iter().filter(|file| file.is_file()) {
            for import in imports(&fs::read_to_string(file).unwrap(), "crate::") {
                let is_below = layers[..=level].contains(&import.as_str());
                assert!(is_below, "{} imports `{import}`", file.display());
            }
        }
    }
}

/// An item of a folder's `mod.rs` is no file of that folder, so importing one fails too.
#[test]
fn the_files_of_a_folder_import_each_other_in_no_circle() {
    let below_root = &descendants(&source())[1..];
    for folder in below_root.iter().filter(|path| path.is_dir()) {
        let modules = entries(folder)
            .into_iter()
            .filter(|path| name(path) != "mod");
        let graph = modules.map(|path| (name(&path), imports_from_parent(&path)));
        let tangled = tangled(graph.collect());
        assert!(tangled.is_empty(), "{}: {tangled:?}", folder.display());
    }
}
