//! Responses that are made as fast as their reader takes them.
//!
//! A thread writes each into a [`Pipe`], and waits there while the reader is behind. So a reader
//! costs a few pieces of memory however long its response is, and no heartbeat waits for one. The
//! thread ends when the connection does.

use std::io::{self, ErrorKind, Write};
use std::mem;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard};
use std::task::{Context, Poll};

use anyhow::Result;
use hyper::body::{Body, Bytes, Frame};
use tokio::sync::mpsc;

use crate::base::lock;

/// The length of a piece, in bytes.
const PIECE: usize = 32 << 10;

/// Held by the one thread that is making a piece. A crowd of readers therefore takes one core at
/// most, and does not preempt a thread that has locked a device.
static TURN: Mutex<()> = Mutex::new(());

/// The body of a response. An error breaks the connection, so that no part passes for the whole.
pub struct Pieces(mpsc::Receiver<Result<Bytes>>);

impl Pieces {
    /// What `make` writes.
    pub fn of(make: impl FnOnce(&mut Pipe) -> Result<()> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel(1);
        tokio::task::spawn_blocking(move || {
            let mut pipe = Pipe {
                piece: Vec::new(),
                sender: sender.clone(),
                turn: Some(lock(&TURN)),
            };
            let outcome = make(&mut pipe).and_then(|()| Ok(pipe.flush()?));
            drop(pipe);
            if let Err(error) = outcome {
                // This fails only if the reader has gone.
                let _ = sender.blocking_send(Err(error));
            }
        });
        Self(receiver)
    }
}

impl Body for Pieces {
    type Data = Bytes;
    type Error = anyhow::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        self.0.poll_recv(context).map_ok(Frame::data)
    }
}

/// Where a response is written. No lock may be held during a write, which can wait for the reader.
pub struct Pipe {
    piece: Vec<u8>,
    sender: mpsc::Sender<Result<Bytes>>,
    turn: Option<MutexGuard<'static, ()>>,
}

impl Pipe {
    /// Lets other responses be made during a `wait`.
    pub fn idle<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.turn = None;
        let result = wait();
        self.turn = Some(lock(&TURN));
        result
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.piece.len() == PIECE {
            self.flush()?;
        }
        let count = bytes.len().min(PIECE - self.piece.len());
        self.piece.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        let piece = mem::take(&mut self.piece);
        let sender = self.sender.clone();
        let sent = self.idle(|| sender.blocking_send(Ok(piece.into())));
        sent.map_err(|_| ErrorKind::BrokenPipe.into())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test]
    async fn a_reader_that_stalls_stops_its_own_response_and_no_other() -> Result<()> {
        let (report, written) = channel();
        let mut stalled = Pieces::of(move |pipe| {
            let count = (0..1000).take_while(|_| pipe.write_all(&[0; PIECE]).is_ok());
            Ok(report.send(count.count())?)
        });
        assert!(stalled.frame().await.is_some());

        let other = Pieces::of(|pipe| Ok(pipe.write_all(&[7; 3 * PIECE + 1])?));
        assert!(other.collect().await?.to_bytes() == [7; 3 * PIECE + 1][..]);
        drop(stalled);
        // One was read, one was in the channel, and one was on its way there.
        assert!(written.recv()? <= 3);
        Ok(())
    }

    #[tokio::test]
    async fn a_response_that_fails_does_not_end_as_a_whole_one_does() {
        let failing = Pieces::of(|_| anyhow::bail!("no more"));
        assert!(failing.collect().await.is_err());
    }
}
