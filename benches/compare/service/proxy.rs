//! The latency that the proxy adds, beside nginx's on the same upstream.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::engines::Engines;
use super::http::{Connection, request};
use super::indexer::Service;
use super::process::{Programs, eventually, free_port};
use super::routers::Router;
use crate::results::{Results, print_head, print_row, quantile, within};
use crate::workload::{BLOCK_TOKENS, tokens_of};

const WORKERS: usize = 8;
const PROMPT_BLOCKS: [usize; 2] = [64, 768];
const TARGETS: [f64; 2] = [1.25, 1.5];
const ROUNDS: usize = 50;
const ROUND: usize = 100;
const ANSWER: &str =
    r#"{"choices":[{"index":0,"text":"a","finish_reason":"length"}],"usage":{"prompt_tokens":1}}"#;

pub fn run(programs: &Programs, results: &Results) -> Result<()> {
    let upstream = TcpListener::bind("127.0.0.1:0")?;
    let port = upstream.local_addr()?.port();
    std::thread::spawn(move || {
        upstream.incoming().flatten().for_each(|it| drop(std::thread::spawn(|| answer_all(it))))
    });
    let medians = results.medians(&PROMPT_BLOCKS, |&blocks| measure(programs, port, blocks))?;
    print_head("Median latency, µs", &["Direct", "Added by nginx", "Added by kvatlas", "Ratio", "Target"]);
    for ((blocks, target), figures) in PROMPT_BLOCKS.iter().zip(TARGETS).zip(medians) {
        let name = format!("{}k tokens as ids", blocks * BLOCK_TOKENS / 1024);
        print_row(&name, &figures, &within(figures[2] / figures[1], target));
    }
    Ok(())
}

fn measure(programs: &Programs, upstream: u16, blocks: usize) -> Result<[f64; 3]> {
    let url = format!("http://127.0.0.1:{upstream}");
    let nginx = Router::nginx(std::slice::from_ref(&url))?;
    let ports = [upstream, nginx.port, free_port()?];
    let mut service = Service::kvatlas(&programs.kvatlas, &format!("--proxy-listen 127.0.0.1:{}", ports[2]))?;
    let mut engines = Engines::join(&mut service, WORKERS)?;
    let shares: Vec<_> = (0..WORKERS).map(|worker| if worker < 4 { blocks } else { 32 }).collect();
    let tokens = tokens_of(&engines.share(&mut service, &shares)?);
    for row in service.rows()? {
        let worker = row["name"].as_str().context("no name")?.parse()?;
        service.put(worker, &json!({"model": "m", "events": row["events"], "url": url}))?;
    }
    // A worker is not scored until its new URL has answered.
    eventually(|| service.check(&tokens, &shares))?;

    let asked = request("POST", "/v1/completions", &json!({"model": "m", "prompt": tokens, "max_tokens": 1}));
    let mut connections =
        ports.iter().map(|&port| eventually(|| Connection::open(port))).collect::<Result<Vec<_>>>()?;
    let mut times: [Vec<f64>; 3] = Default::default();
    for _ in 0..ROUNDS {
        for (connection, times) in connections.iter_mut().zip(&mut times) {
            for _ in 0..ROUND {
                let began = Instant::now();
                connection.send(&asked)?;
                ensure!(connection.receive()? == ANSWER.as_bytes(), "the answer has changed");
                times.push(began.elapsed().as_secs_f64() * 1e6);
            }
        }
    }
    let [direct, nginx, ours] = times.map(|times| quantile(times, 0.5));
    Ok([direct, nginx - direct, ours - direct])
}

fn answer_all(mut socket: TcpStream) -> Result<()> {
    let answer = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{ANSWER}",
        ANSWER.len()
    );
    let (mut buffer, mut filled) = (vec![0; 1 << 20], 0);
    socket.set_nodelay(true)?;
    while let read @ 1.. = socket.read(&mut buffer[filled..])? {
        filled += read;
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut head = httparse::Request::new(&mut headers);
        if let httparse::Status::Complete(start) = head.parse(&buffer[..filled])?
            && filled >= start + super::http::content_length(head.headers)?
        {
            socket.write_all(answer.as_bytes())?;
            filled = 0;
        }
    }
    Ok(())
}
