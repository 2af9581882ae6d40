//! Expands input that is too large to hold, a piece at a time.
//!
//! Memory is bounded by the decoder's window. The caller bounds how much it reads.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use super::{Format, MAX_XZ_MEMORY_KIB, check_zstd, without_padding};

/// The contents of one or more streams of one format, which zeros may pad.
///
/// A stream's checksum is compared at its end, so read until there is no more.
pub struct Stream<R: BufRead> {
    format: Format,
    /// Nothing after an error.
    state: Option<State<R>>,
}

enum State<R: BufRead> {
    Between(R),
    Gzip(Box<GzDecoder<R>>),
    Xz(Box<XzReader<R>>),
    Zstd(Box<StreamingDecoder<R, FrameDecoder>>),
    Lz4(Box<lz4_flex::frame::FrameDecoder<R>>),
}

impl<R: BufRead> Stream<R> {
    /// Expands `input`, whose first bytes are also given as `start`. Returns nothing if it is not
    /// compressed, or is in lz4's legacy format, which only [`expand`](super::expand) reads.
    pub fn new(start: &[u8], input: R) -> Option<Self> {
        let format = Format::of(start).filter(|format| !matches!(format, Format::LegacyLz4))?;
        let state = Some(State::Between(input));
        Some(Self { format, state })
    }

    fn advance(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let state = self.state.take();
            let mut state = state.ok_or_else(|| io::Error::other("it has already failed"))?;
            let length = match &mut state {
                State::Between(_) => 0,
                State::Gzip(decoder) => decoder.read(buffer)?,
                State::Xz(decoder) => decoder.read(buffer)?,
                State::Zstd(decoder) => decoder.read(buffer)?,
                State::Lz4(decoder) => decoder.read(buffer)?,
            };
            if length > 0 {
                self.state = Some(state);
                return Ok(length);
            }
            let mut input = state.finish()?;
            let Some(first) = skip_padding(&mut input)? else {
                self.state = Some(State::Between(input));
                return Ok(0);
            };
            self.state = Some(State::start(self.format, first, input)?);
        }
    }
}

impl<R: BufRead> Read for Stream<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        let name = self.format.name();
        self.advance(buffer).map_err(|cause| {
            io::Error::other(format!("its {name} data is damaged or cut short ({cause})"))
        })
    }
}

impl<R: BufRead> State<R> {
    /// Starts on the stream whose `first` byte is next in `input`.
    fn start(format: Format, first: u8, mut input: R) -> io::Result<Self> {
        Ok(match format {
            Format::Gzip => Self::Gzip(GzDecoder::new(input).into()),
            Format::Xz => Self::Xz(XzReader::new_mem_limit(input, false, MAX_XZ_MEMORY_KIB).into()),
            Format::Zstd | Format::SkippableFrame if matches!(first, 0x50..=0x5F) => {
                skip_frame(&mut input)?;
                Self::Between(input)
            }
            Format::Zstd | Format::SkippableFrame => {
                let decoder = StreamingDecoder::new(input).map_err(io::Error::other)?;
                Self::Zstd(decoder.into())
            }
            Format::Lz4 | Format::LegacyLz4 => {
                Self::Lz4(lz4_flex::frame::FrameDecoder::new(input).into())
            }
        })
    }

    /// What follows a stream that has ended.
    fn finish(self) -> io::Result<R> {
        Ok(match self {
            Self::Between(input) => input,
            Self::Gzip(decoder) => decoder.into_inner(),
            Self::Xz(decoder) => decoder.into_inner(),
            Self::Zstd(decoder) => {
                check_zstd(&decoder.decoder)?;
                decoder.into_inner()
            }
            Self::Lz4(decoder) => decoder.into_inner(),
        })
    }
}

/// Consumes zeros, and returns the byte after them without consuming it.
fn skip_padding(input: &mut impl BufRead) -> io::Result<Option<u8>> {
    loop {
        let buffered = input.fill_buf()?;
        let rest = without_padding(buffered);
        let zeros = buffered.len() - rest.len();
        if zeros == 0 {
            return Ok(rest.first().copied());
        }
        input.consume(zeros);
    }
}

fn skip_frame(input: &mut impl Read) -> io::Result<()> {
    let mut header = [0; 8];
    input.read_exact(&mut header)?;
    let [_, 0x2A, 0x4D, 0x18, length @ ..] = header else {
        return Err(io::Error::other("other data follows it"));
    };
    let length = u64::from(u32::from_le_bytes(length));
    if io::copy(&mut input.take(length), &mut io::sink())? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}
