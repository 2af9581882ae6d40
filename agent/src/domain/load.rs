//! `domain load`: downloads a program into a stopped sandbox.
//!
//! The hypervisor keeps the old program until the last request, so a failure changes nothing.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::control::{MAX_SEGMENTS, Request, Status, operation};
use bartizan_abi::image::{Load, Span};
use bartizan_abi::machine::RAM;
use bartizan_abi::measure::download::own_layout;
use bartizan_program::program::Program;
use zerocopy::IntoBytes;

use super::{manager, sandbox};
use crate::control::{Control, DATA_MAX, name_of, request};

/// How much of a file may be symbols and other things that are not loaded.
const UNLOADED_MAX: u64 = 32 << 20;

/// A program as the hypervisor takes it.
#[derive(Debug)]
struct Download {
    entry: u64,
    bytes: Vec<u8>,
    loads: Vec<Load>,
}

/// Makes the file at `path` the program of the sandbox `name`.
pub fn run(name: &str, path: &Path, address: Option<u64>) -> Result<String> {
    // The file may be a slow pipe, so nobody waits in the queue while it is read.
    let domain = sandbox(manager()?.domains(), name)?;
    let download = (check_stopped(&domain).and_then(|()| read(path, &domain)))
        .and_then(|file| prepare(file, address, &domain));
    let sent = download.and_then(|download| send(&download, domain.domain).map(|()| download));
    let download = sent.with_context(|| format!("cannot load {} into `{name}`", path.display()))?;
    let size = download.bytes.len();
    Ok(format!(
        "{name} boots these {size} bytes when it next has a core"
    ))
}

fn check_stopped(domain: &Status) -> Result<()> {
    let name = name_of(domain);
    ensure!(domain.download_max > 0, "its max_download is 0");
    ensure!(
        domain.cores == 0,
        "it still has a core: `stop {name}` first"
    );
    Ok(())
}

fn read(path: &Path, domain: &Status) -> Result<Vec<u8>> {
    let limit = domain.download_max + UNLOADED_MAX;
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= limit,
        "it is far larger than max_download"
    );
    Ok(bytes)
}

fn prepare(file: Vec<u8>, address: Option<u64>, domain: &Status) -> Result<Download> {
    let whole = as_it_is(&file, domain);
    let program = Program::parse_within(file, domain.download_max + UNLOADED_MAX)?;
    match (&program, address) {
        (Program::Raw(bytes), _) if bytes.len() < 4 => bail!("it is shorter than an instruction"),
        (_, Some(address)) if program.takes_load_address() => {
            ensure!(
                address.is_multiple_of(4),
                "--address is not a multiple of 4"
            );
        }
        (_, Some(_)) => bail!(
            "--address is for raw binaries and Images other than Linux, and this file says where it goes"
        ),
        (_, None) => {}
    }
    if let Err(error) = program.check_address(RAM, address) {
        bail!("{error}; give its ELF file, or its link address with --address");
    }
    let elf = program.locate(RAM, address);
    let room = Span::new(RAM, domain.program_room);
    let extent = elf.extent();
    ensure!(
        room.contains(extent),
        "it needs {:#x} bytes at {:#x}, but the sandbox has room from {RAM:#x} to {:#x}",
        extent.size,
        extent.start,
        room.end()
    );

    if let Some(whole) = whole {
        return Ok(whole);
    }

    let (bytes, loads) = elf.packed();
    let size = bytes.len() as u64;
    let most = domain.download_max;
    ensure!(
        size <= most,
        "it has {size} bytes to load, and max_download is {most}"
    );

    let entry = elf.entry;
    Ok(Download {
        entry,
        bytes,
        loads,
    })
}

/// An ELF file sent whole, so that it is measured with the digest that `sha256sum` gives it.
fn as_it_is(file: &[u8], domain: &Status) -> Option<Download> {
    let read =
        |offset, into: &mut [u8]| into.copy_from_slice(&file[offset as usize..][..into.len()]);
    let (entry, loads) = own_layout(file.len() as u64, RAM, &read)?;
    let fits = file.len() as u64 <= domain.download_max && loads.len() <= MAX_SEGMENTS;
    (fits && file.starts_with(b"\x7FELF")).then(|| Download {
        entry,
        bytes: file.to_vec(),
        loads: loads.to_vec(),
    })
}

fn send(program: &Download, domain: u32) -> Result<()> {
    let mut control = Control::open()?;
    download(&mut control, domain, &program.bytes)?;
    let install = Request {
        argument: program.entry,
        ..request(operation::INSTALL, domain)
    };
    control.request(install, program.loads.as_bytes()).map(drop)
}

/// Puts `bytes` in the store of the domain with that index, beside the program in use.
pub fn download(control: &mut Control, domain: u32, bytes: &[u8]) -> Result<()> {
    for (argument, piece) in (0..).step_by(DATA_MAX).zip(bytes.chunks(DATA_MAX)) {
        control.request(
            Request {
                argument,
                ..request(operation::DOWNLOAD, domain)
            },
            piece,
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prepared(file: &[u8], address: Option<u64>) -> Result<Download> {
        let domain = Status {
            download_max: 0x1000,
            program_room: 0x10_0000,
            ..Status::default()
        };
        prepare(file.to_vec(), address, &domain)
    }

    /// An ELF file that has four bytes of value n + 1 at the nth of `offsets` into RAM.
    fn elf(offsets: &[u64]) -> Vec<u8> {
        let count = offsets.len() as u64;
        let ident = u64::from_le_bytes(*b"\x7FELF\x02\x01\x01\0");
        let kind = 0x1_00B7_0002;
        let mut words = vec![ident, 0, kind, RAM, 64, 0, 56 << 48 | 64 << 32, count];
        for (n, offset) in (0..).zip(offsets) {
            words.extend([
                1,
                64 + 56 * count + 8 * n,
                RAM + offset,
                RAM + offset,
                4,
                8,
                4,
            ]);
        }
        words.extend((1..=count).map(|n| n * 0x0101_0101));
        words.as_bytes().to_vec()
    }

    #[test]
    fn any_number_of_segments_land_where_they_are_linked() -> Result<()> {
        let offsets = [
            0, 8, 0x2000, 0x4000, 0x4010, 0x6000, 0x8000, 0xA000, 0xC000, 0xE000,
        ];
        let download = prepared(&elf(&offsets), None)?;
        assert_eq!((download.entry, download.loads.len()), (RAM, MAX_SEGMENTS));
        let mut ram = vec![0; 0x1_0000];
        let mut expected = vec![0; 0x1_0000];
        for Load { guest, file } in download.loads {
            let bytes = &download.bytes[file.start as usize..file.end() as usize];
            ram[(guest - RAM) as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        for (value, offset) in (1..).zip(offsets) {
            expected[offset as usize..][..4].fill(value);
        }
        assert!(ram == expected);
        Ok(())
    }

    #[test]
    fn an_elf_file_that_fits_is_sent_as_it_is() -> Result<()> {
        let file = elf(&[0, 0x2000]);
        let download = prepared(&file, None)?;
        let second = download.loads[1];
        assert_eq!((download.entry, second.guest), (RAM, RAM + 0x2000));
        assert_eq!(
            download.bytes[second.file.start as usize..second.file.end() as usize],
            [2; 4]
        );
        assert!(download.bytes == file);
        Ok(())
    }

    #[test]
    fn a_program_that_could_not_run_is_refused_with_the_reason() {
        for (file, address, cause) in [
            (&[][..], None, "it is empty"),
            (&[1; 3], None, "shorter than an instruction"),
            (&[1; 0x1001], None, "max_download is 4096"),
            (&[1; 8], Some(RAM + 2), "multiple of 4"),
            (&[1; 8], Some(RAM + 0xF_FFFC), "has room from"),
            (&[1; 8], Some(u64::MAX - 3), "has room from"),
            (&elf(&[0]), Some(RAM), "for raw binaries"),
            (&elf(&[0, 0xF_FFFC]), None, "has room from"),
            (&elf(&[0])[..70], None, "damaged ELF"),
        ] {
            let message = prepared(file, address).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
