//! An HTTP connection that takes almost no time of its own, and can have a request under way
//! while its thread serves other connections.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(120);

pub fn request(method: &str, path: &str, body: &Value) -> Vec<u8> {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let headers =
        format!("host: localhost\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
    format!("{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}").into_bytes()
}

pub fn content_length(headers: &[httparse::Header]) -> Result<usize> {
    let length = headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    Ok(str::from_utf8(length.map_or(b"0", |header| header.value))?.parse()?)
}

pub struct Connection {
    socket: TcpStream,
    buffer: Vec<u8>,
}

impl Connection {
    pub fn open(port: u16) -> Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self { socket, buffer: vec![0; 32 << 20] })
    }

    pub fn send(&mut self, request: &[u8]) -> Result<()> {
        Ok(self.socket.write_all(request)?)
    }

    /// The body of a successful answer.
    pub fn receive(&mut self) -> Result<&[u8]> {
        let mut filled = 0;
        loop {
            let read = self.socket.read(&mut self.buffer[filled..])?;
            ensure!(read > 0, "the answer broke off");
            filled += read;
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut head = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(start) = head.parse(&self.buffer[..filled])? else { continue };
            if filled >= start + content_length(head.headers)? {
                let (status, body) = (head.code.context("no status")?, &self.buffer[start..filled]);
                ensure!(status < 300, "{status}: {}", String::from_utf8_lossy(body));
                return Ok(body);
            }
        }
    }

    pub fn call(&mut self, request: &[u8]) -> Result<Value> {
        self.send(request)?;
        Ok(serde_json::from_slice(self.receive()?).unwrap_or_default())
    }
}
