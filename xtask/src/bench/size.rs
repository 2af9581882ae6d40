//! How much source and code runs at EL2.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use bartizan_workspace as workspace;

use super::Figure;
use super::sources::{self, INSTRUCTION};

const LINES_TARGET: u64 = 10_500;
const ASSEMBLY: &str = "hypervisor/src/arch";

pub fn measure() -> Result<Vec<Figure>> {
    let all = sources::of_each_instruction()?;
    let own = all
        .iter()
        .flatten()
        .filter_map(|file| file.strip_prefix("./"));
    let mut files = BTreeSet::from_iter(own.map(|file| workspace::root().join(file)));
    for entry in fs::read_dir(workspace::root().join(ASSEMBLY))? {
        files.insert(entry?.path());
    }
    let mut lines = 0;
    let mut rust = 0;
    let mut assembly = 0;
    for file in files.iter().filter(|file| file.is_file()) {
        let text = fs::read_to_string(file)?;
        let code = code(&text);
        lines += code.len() as u64;
        if file.extension().is_some_and(|end| end == "S") {
            assembly += code.len() as u64
        } else {
            rust += unsafe_lines(&code)
        }
    }
    let limit = Some(lines / 20);
    Ok(vec![
        Figure::new("size/source".into(), lines, "lines", Some(LINES_TARGET)),
        Figure::new("size/unsafe".into(), rust + assembly, "lines", limit)
            .beside("assembly", assembly),
        Figure::new(
            "size/code".into(),
            all.len() as u64 * INSTRUCTION,
            "bytes",
            None,
        ),
    ])
}

/// The lines that are neither blank nor comments, up to a file's own tests.
fn code(text: &str) -> Vec<&str> {
    let text = text
        .split("#[cfg(test)]\nmod tests {")
        .next()
        .unwrap_or(text);
    let lines = text.lines().map(str::trim);
    lines
        .filter(|line| !line.is_empty() && !line.starts_with("//"))
        .collect()
}

/// How many of them say `unsafe`, or lie within the braces that follow it.
fn unsafe_lines(code: &[&str]) -> u64 {
    let mut depth = 0;
    let mut count = 0;
    for line in code {
        let rest = if depth > 0 {
            Some(*line)
        } else {
            line.find("unsafe ").map(|at| &line[at..])
        };
        if let Some(rest) = rest {
            depth = (depth + rest.matches('{').count()).saturating_sub(rest.matches('}').count());
            count += 1;
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_tests_do_not_count_and_a_block_counts_whole() {
        let text = "// unsafe {\nlet a = unsafe { b };\nif a {\n\nunsafe {\nif c { d }\n}\n}\n\
                    #[cfg(test)]\nmod tests {\nunsafe { e }\n}";
        assert_eq!((code(text).len(), unsafe_lines(&code(text))), (6, 4));
    }
}
