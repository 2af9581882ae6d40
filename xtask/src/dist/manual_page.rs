//! The proxy's manual page. It is made of the program's own help, so the two cannot differ.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bartizan_process::command;

/// The page of the program `proxy`, in roff. `date` is like 2027-01-31.
pub fn of(proxy: &Path, date: &str) -> Result<String> {
    let help = |topic: Option<&str>| command::output(Command::new(proxy).arg("help").args(topic));
    let overview = help(None)?;
    let mut page = format!(
        ".TH BARTIZAN-PROXY 1 {date} \"Bartizan {}\"\n.ad l\n.SH NAME\nbartizan-proxy \\- {}\n\
         .SH DESCRIPTION\n{}.SH COMMANDS\n",
        env!("CARGO_PKG_VERSION"),
        overview.lines().next().unwrap_or_default(),
        roff(&overview),
    );
    let listed = overview.lines().skip_while(|line| *line != "Commands:");
    let names = listed.skip(1).map_while(|it| it.split_whitespace().next());
    for name in names.filter(|name| *name != "help") {
        page += &format!(".SS {name}\n{}", roff(&help(Some(name))?));
    }
    Ok(page + ".SH SEE ALSO\nThe manual, in /usr/share/doc/bartizan\\-proxy/docs.\n")
}

/// Keeps the lines and their indentation, and lets a long one wrap.
fn roff(text: &str) -> String {
    let line = |line: &str| {
        let words = line.trim();
        if words.is_empty() {
            return ".sp\n".into();
        }
        let indent = line.len() - line.trim_start().len();
        let words = words.replace('\\', "\\e").replace('-', "\\-");
        let words = words.replace('\'', "\\(aq").replace('`', "\\(ga");
        format!(".RS {indent}\n\\&{words}\n.RE\n")
    };
    text.lines().map(line).collect()
}
