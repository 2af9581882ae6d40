//! Writes a device tree as source, from which `dtc` makes the same tree again.

use bartizan_pack::Preview;
use dtoolkit::model::{DeviceTree, DeviceTreeNode};
use dtoolkit::{Node as _, Property as _};

use crate::machine::as_strings;

/// The first words of each generated file. A domain's name has nothing that could end a comment.
pub fn heading(domain: &Preview) -> String {
    let name = &domain.name;
    format!(
        "Written by `bartizan kit` for the domain `{name}`. Run that again when the system file changes."
    )
}

pub fn decompile(domain: &Preview, tree: &DeviceTree) -> String {
    let mut text = format!("/* {} */\n\n/dts-v1/;\n\n", heading(domain));
    for reserved in &tree.memory_reservations {
        text += &format!(
            "/memreserve/ {:#x} {:#x};\n",
            reserved.address(),
            reserved.size()
        );
    }
    text + &node("/", &tree.root, "")
}

fn node(name: &str, contents: &DeviceTreeNode, indent: &str) -> String {
    let mut text = format!("{indent}{name} {{\n");
    for property in contents.properties() {
        text += &format!(
            "{indent}\t{}{};\n",
            property.name(),
            value(property.value())
        );
    }
    for child in contents.children() {
        text += &format!("\n{}", node(child.name(), child, &format!("{indent}\t")));
    }
    text + indent + "};\n"
}

/// What follows a property's name.
fn value(bytes: &[u8]) -> String {
    if bytes.is_empty() {
        return String::new();
    }
    if let Some(list) = as_strings(bytes) {
        return format!(" = {}", quoted(&list));
    }
    match bytes.as_chunks() {
        (cells, []) => {
            let cell = |cell: &[u8; 4]| format!("{:#x}", u32::from_be_bytes(*cell));
            format!(" = <{}>", Vec::from_iter(cells.iter().map(cell)).join(" "))
        }
        _ => {
            let bytes = Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
            format!(" = [{}]", bytes.join(" "))
        }
    }
}

/// A list of strings, of which one may be a user's command line.
pub fn quoted(list: &[impl AsRef<str>]) -> String {
    let quote = |text: &str| {
        let escaped = text.replace('\\', r"\\").replace('"', "\\\"");
        format!("\"{escaped}\"")
    };
    Vec::from_iter(list.iter().map(|it| quote(it.as_ref()))).join(", ")
}
