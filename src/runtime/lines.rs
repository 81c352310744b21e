//! Splits a watch's reply into lines of bounded length.

use http_body_util::BodyExt;

use super::server::{ApiError, Body};

/// Ten times the largest object that etcd takes by default.
const MAX_LINE_BYTES: usize = 16 << 20;

pub(super) struct Lines {
    body: Body,
    /// Counts towards the streams of its connection.
    _client: Box<dyn Send>,
    /// What has arrived of the next line, and after it.
    buffer: Vec<u8>,
    /// The buffer has no line break before this.
    searched: usize,
}

impl Lines {
    pub(super) fn new(body: Body, client: impl Send + 'static) -> Self {
        Self { body, _client: Box::new(client), buffer: Vec::new(), searched: 0 }
    }

    /// `None` means that the server has ended the reply in good order.
    pub(super) async fn next(&mut self) -> Result<Option<String>, ApiError> {
        loop {
            let line_break = self.buffer[self.searched..].iter().position(|byte| *byte == b'\n');
            self.searched = line_break.map_or(self.buffer.len(), |offset| self.searched + offset);
            if self.searched > MAX_LINE_BYTES {
                return Err(ApiError::TooLarge);
            }
            if line_break.is_some() {
                // The line takes the allocation with it, so a watch at rest holds none.
                let rest = self.buffer.split_off(std::mem::take(&mut self.searched) + 1);
                let line = String::from_utf8(std::mem::replace(&mut self.buffer, rest));
                return line.map(Some).map_err(|error| ApiError::transport(&error));
            }
            match self.body.frame().await.transpose()? {
                Some(frame) => self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(ApiError::Transport("the watch ended within an event".to_owned())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(bytes: &[u8]) -> Lines {
        let body = http_body_util::Full::from(bytes.to_vec());
        Lines::new(body.map_err(|never| match never {}).boxed_unsync(), ())
    }

    #[tokio::test]
    async fn only_whole_lines_count() {
        let mut lines = lines_of(b"a\nb\n");
        for expected in [Some("a\n"), Some("b\n"), None] {
            assert_eq!(lines.next().await.unwrap().as_deref(), expected);
        }
        assert!(matches!(lines_of(b"a").next().await, Err(ApiError::Transport(_))));
    }

    #[tokio::test]
    async fn an_endless_line_is_refused() {
        let mut lines = lines_of(&vec![b'a'; MAX_LINE_BYTES + 1]);
        assert!(matches!(lines.next().await, Err(ApiError::TooLarge)));
    }
}
