//! Splits a byte stream into frames, each of which follows its length.
//!
//! The peer is not trusted: a length is checked before any memory is set aside for its frame.

use tokio::io::{AsyncRead, AsyncReadExt};

/// Why a stream gives no more frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// It was closed or broken, perhaps in the middle of a frame.
    Closed,
    /// It announced a length that no frame has.
    BadLength,
}

/// Reads frames that have an `N`-byte prefix.
pub struct Frames<R, const N: usize> {
    stream: R,
    length: fn([u8; N]) -> Option<usize>,
    buffer: Vec<u8>,
    /// How much of `buffer` has been handed out.
    consumed: usize,
}

impl<R: AsyncRead + Unpin, const N: usize> Frames<R, N> {
    /// `length` decodes a prefix. By refusing large ones it bounds the memory that a peer can
    /// claim.
    pub fn new(stream: R, length: fn([u8; N]) -> Option<usize>) -> Self {
        Self {
            stream,
            length,
            buffer: Vec::new(),
            consumed: 0,
        }
    }

    /// The stream, for writing.
    pub fn stream(&mut self) -> &mut R {
        &mut self.stream
    }

    /// Gives back the room that a long frame took, for a connection that is mostly idle.
    pub fn shrink(&mut self) {
        const ENOUGH: usize = 256;
        if self.consumed == self.buffer.len() && self.buffer.capacity() > ENOUGH {
            self.buffer = Vec::with_capacity(ENOUGH);
            self.consumed = 0;
        }
    }

    /// The next frame. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Result<Vec<u8>, End> {
        // A peer that always has more to say must not starve the others.
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some((prefix, rest)) = self.buffer[self.consumed..].split_first_chunk() {
                let length = (self.length)(*prefix).ok_or(End::BadLength)?;
                if let Some(frame) = rest.get(..length) {
                    self.consumed += N + length;
                    return Ok(frame.to_vec());
                }
                self.buffer.reserve(length);
            }
            self.buffer.drain(..self.consumed);
            self.consumed = 0;
            if !matches!(self.stream.read_buf(&mut self.buffer).await, Ok(1..)) {
                return Err(End::Closed);
            }
        }
    }
}
