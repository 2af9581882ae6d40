//! The manual's pictures, as SVG.

use std::fmt::Write;

const FONT: &str =
    r#"font-family="ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace" font-size="12""#;
const CHARACTER: f32 = 7.3;
const LINE: usize = 16;

/// A picture `lines` high, on a background of its own so that it reads in any theme.
fn picture(width: usize, lines: usize, background: &str, body: &str) -> String {
    let height = (lines + 1) * LINE;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" {FONT}>\n\
         <rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"{background}\"/>\n{body}</svg>\n"
    )
}

fn text(body: &mut String, x: usize, line: usize, colour: &str, words: &str) {
    let y = LINE * (line + 1) + 4;
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    let _ = writeln!(
        body,
        r#"<text x="{x}" y="{y}" fill="{colour}" xml:space="preserve">{words}</text>"#
    );
}

/// A terminal that shows `lines`, each in its colour.
pub fn terminal<'a>(lines: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    const COLUMNS: usize = 104;
    let mut body = String::new();
    let mut count = 0;
    for (line, colour) in lines {
        let characters = Vec::from_iter(line.chars().filter(|c| !c.is_control()));
        for (row, piece) in characters.chunks(COLUMNS).enumerate() {
            text(
                &mut body,
                12,
                count + row,
                colour,
                &String::from_iter(piece),
            );
        }
        count += characters.len().div_ceil(COLUMNS).max(1);
    }
    picture(
        24 + (COLUMNS as f32 * CHARACTER) as usize,
        count,
        "#16191f",
        &body,
    )
}

/// A group of bars: its name, and a label and a value for each. The last is ours.
pub type Group<'a> = (&'a str, Vec<(&'a str, u64)>);

/// Horizontal bars from zero. Each group has a scale of its own.
pub fn bars(title: &str, groups: &[Group<'_>]) -> String {
    const START: usize = 400;
    const LONGEST: u64 = 300;
    let mut body = String::new();
    let mut line = 2;
    text(&mut body, 12, 0, "#222", title);
    for (name, values) in groups {
        text(&mut body, 12, line, "#222", name);
        let most = values.iter().map(|&(_, value)| value).fold(1, u64::max);
        for (index, &(label, value)) in values.iter().enumerate() {
            let colour = if index + 1 == values.len() {
                "#1f6feb"
            } else {
                "#a8b0ba"
            };
            let width = (value * LONGEST / most) as usize;
            let y = LINE * line + 10;
            let _ = writeln!(
                body,
                r#"<rect x="{START}" y="{y}" width="{width}" height="12" fill="{colour}"/>"#
            );
            text(&mut body, START - 110, line, "#555", label);
            text(
                &mut body,
                START + width + 6,
                line,
                "#222",
                &value.to_string(),
            );
            line += 1;
        }
        line += 1;
    }
    picture(START + LONGEST as usize + 100, line - 1, "#fff", &body)
}
