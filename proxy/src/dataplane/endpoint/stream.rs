//! One connection of a [`Stack`], as a session reads and writes it. While that waits, it also runs TCP's
//! timers.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Instant;

use smoltcp::iface::SocketHandle;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep_until};

use super::stack::Stack;
use crate::base::lock;

/// Dropping it resets the connection.
pub struct Stream {
    stack: Arc<Mutex<Stack>>,
    socket: SocketHandle,
    /// Set only while something has yet to be acknowledged.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Stream {
    pub fn new(stack: Arc<Mutex<Stack>>, socket: SocketHandle) -> Self {
        Self {
            stack,
            socket,
            timer: None,
        }
    }

    /// Has the task woken when something is to be sent again.
    fn wait<T>(&mut self, context: &mut Context<'_>) -> Poll<T> {
        let mut stack = lock(&self.stack);
        loop {
            let now = Instant::now();
            let Some(due) = stack.due(now) else {
                self.timer = None;
                return Poll::Pending;
            };
            if due <= now {
                stack.turn(None, now);
                // A turn that has sent nothing must not make this spin.
                if stack.due(now).is_some_and(|due| due <= now) {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                continue;
            }
            let timer = self
                .timer
                .get_or_insert_with(|| Box::pin(sleep_until(due.into())));
            timer.as_mut().reset(due.into());
            std::task::ready!(timer.as_mut().poll(context));
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut stack = lock(&self.stack);
        let socket = stack.socket(self.socket);
        if !socket.may_recv() {
            return Poll::Ready(Ok(()));
        }
        if !socket.can_recv() {
            socket.register_recv_waker(context.waker());
            drop(stack);
            return self.wait(context);
        }
        let was_crowded = socket.recv_queue() > socket.recv_capacity() / 4;
        let read = socket.recv(|bytes| {
            let count = bytes.len().min(into.remaining());
            (count, into.put_slice(&bytes[..count]))
        });
        // The device may be waiting to hear that there is room.
        if was_crowded {
            stack.turn(None, Instant::now());
        }
        Poll::Ready(read.map_err(|_| ErrorKind::ConnectionReset.into()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut stack = lock(&self.stack);
        let socket = stack.socket(self.socket);
        match socket.send_slice(bytes) {
            Ok(0) if !bytes.is_empty() => {
                socket.register_send_waker(context.waker());
                drop(stack);
                self.wait(context)
            }
            Ok(count) => {
                stack.turn(None, Instant::now());
                Poll::Ready(Ok(count))
            }
            Err(_) => Poll::Ready(Err(ErrorKind::BrokenPipe.into())),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        lock(&self.stack).close(self.socket);
    }
}
