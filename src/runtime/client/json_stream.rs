//! Splits a watch's reply into JSON objects of bounded length.
//!
//! kube-apiserver puts each event on a line, but other servers indent theirs. serde_json cannot resume a parse, and to
//! start one again for each piece of a large event would take quadratic time. So this only finds where an object ends.

use http_body_util::BodyExt;

use super::{ApiError, Body};

/// Ten times the largest object that etcd takes by default.
const MAX_EVENT_BYTES: usize = 16 << 20;

pub(crate) struct JsonStream {
    body: Body,
    /// Keeps the watch counted among the streams of its connection.
    _client: Box<dyn Send>,
    /// The bytes that have arrived and have not been returned yet.
    buffer: Vec<u8>,
    scanner: Scanner,
}

/// The state of a search for the end of an object.
#[derive(Default)]
struct Scanner {
    position: usize,
    open_braces: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Scanner {
    /// The length of the first object, with the white space before it, once all of it has arrived.
    fn find_end(&mut self, buffer: &[u8]) -> Result<Option<usize>, ApiError> {
        for byte in &buffer[self.position..] {
            self.position += 1;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.is_in_string => self.is_escaped = true,
                b'{' if !self.is_in_string => self.open_braces += 1,
                _ if self.open_braces == 0 && !byte.is_ascii_whitespace() => {
                    return Err(ApiError::Transport("the watch is not a stream of JSON objects".to_owned()));
                }
                b'"' => self.is_in_string = !self.is_in_string,
                b'}' if !self.is_in_string => {
                    self.open_braces -= 1;
                    if self.open_braces == 0 {
                        return Ok(Some(self.position));
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

impl JsonStream {
    pub(crate) fn new(body: Body, client: impl Send + 'static) -> Self {
        Self { body, _client: Box::new(client), buffer: Vec::new(), scanner: Scanner::default() }
    }

    /// `None` means that the server has ended the reply normally.
    pub(crate) async fn next(&mut self) -> Result<Option<String>, ApiError> {
        loop {
            let end = self.scanner.find_end(&self.buffer)?;
            if self.scanner.position > MAX_EVENT_BYTES {
                return Err(ApiError::TooLarge);
            }
            if let Some(end) = end {
                self.scanner = Scanner::default();
                // The object takes the allocation with it, so an idle watch keeps no buffer.
                let rest = self.buffer[end..].trim_ascii_start().to_vec();
                self.buffer.truncate(end);
                let object = String::from_utf8(std::mem::replace(&mut self.buffer, rest));
                return object.map(Some).map_err(|error| ApiError::transport(&error));
            }
            match self.body.frame().await.transpose()? {
                Some(frame) => self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None if self.scanner.open_braces == 0 => return Ok(None),
                None => return Err(ApiError::Transport("the watch ended within an event".to_owned())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use hyper::body::{Bytes, Frame};

    use super::*;

    fn stream_of(bytes: &[u8], piece_size: usize) -> JsonStream {
        let pieces = bytes.chunks(piece_size).map(|piece| Ok(Frame::data(Bytes::copy_from_slice(piece))));
        let body = http_body_util::StreamBody::new(futures::stream::iter(Vec::from_iter(pieces)));
        JsonStream::new(body.boxed_unsync(), ())
    }

    #[tokio::test]
    async fn objects_are_found_however_they_are_laid_out_and_wherever_the_pieces_end() {
        let objects = [r#"{"a":{"b":"}"}}"#, "{\n \"a\": \"\\\"{\\\\\"\n}", "{}", r#"{"é":["{"]}"#];
        for separator in ["", "\n", "\r\n \n"] {
            let text = objects.join(separator) + separator;
            for piece_size in 1..=text.len() {
                let mut stream = stream_of(text.as_bytes(), piece_size);
                for expected in objects {
                    assert_eq!(stream.next().await.unwrap().unwrap().trim_start(), expected);
                }
                assert_eq!(stream.next().await.unwrap(), None);
            }
        }
    }

    #[tokio::test]
    async fn half_an_object_and_other_text_are_errors() {
        for text in [r#"{"a":{}"#, r#"{"a":"}"#, "<html>", "}", "\"a\""] {
            let result = stream_of(text.as_bytes(), 2).next().await;
            assert!(matches!(result, Err(ApiError::Transport(_))), "{text}: {result:?}");
        }
    }

    #[tokio::test]
    async fn an_endless_object_and_endless_white_space_are_refused() {
        for byte in [b'{', b' '] {
            let mut stream = stream_of(&vec![byte; MAX_EVENT_BYTES + 1], 1 << 14);
            assert!(matches!(stream.next().await, Err(ApiError::TooLarge)));
        }
    }
}
