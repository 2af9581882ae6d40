//! The frames of a connection from an agent, whether it came over TCP or over the device's own
//! link.

use std::time::Duration;

use bartizan_abi::mailbox::Frame;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::base::framing::{End, Frames};

/// How long a peer may leave a frame unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Frames over any kind of connection.
pub type Connection = Frames<Box<dyn Stream>, 2>;

/// A frame as [`Connection`] has read it.
pub fn framed(bytes: &[u8]) -> Frame<'_> {
    Frame::new(bytes).expect("its length was checked when it was read")
}

/// A frame as it goes on the connection.
pub fn prefixed(frame: Frame<'_>) -> Vec<u8> {
    [&frame.prefix(), frame.bytes()].concat()
}

/// Writes a [`prefixed`] frame.
pub async fn send(connection: &mut Connection, bytes: &[u8]) -> Result<(), End> {
    match timeout(WRITE_TIMEOUT, connection.stream().write_all(bytes)).await {
        Ok(Ok(())) => Ok(()),
        _ => Err(End::Closed),
    }
}
