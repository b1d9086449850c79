//! Multi-turn traffic.

use fastrand::Rng;

use crate::arrival::VOCABULARY;

const TURNS_PER_CHAT: usize = 8;

/// One request of a chat.
#[derive(Clone, Debug)]
pub struct Turn {
    /// Chats are numbered from 0 in the order that they begin.
    pub chat: usize,
    pub prompt: Vec<u32>,
    pub reply: Vec<u32>,
}

/// An endless mix of chats that share a system prompt. Each turn repeats its chat so far.
#[derive(Debug)]
pub struct Chats {
    rng: Rng,
    system_prompt: Vec<u32>,
    open: Vec<Option<Chat>>,
    begun: usize,
}

#[derive(Clone, Debug)]
struct Chat {
    number: usize,
    turns: usize,
    history: Vec<u32>,
}

impl Chats {
    pub fn new(system_prompt: &[u32], at_once: usize, seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            system_prompt: system_prompt.into(),
            open: vec![None; at_once],
            begun: 0,
        }
    }

    fn message(&mut self) -> Vec<u32> {
        (0..self.rng.usize(40..400)).map(|_| self.rng.u32(..VOCABULARY)).collect()
    }
}

impl Iterator for Chats {
    type Item = Turn;

    fn next(&mut self) -> Option<Turn> {
        let (question, reply) = (self.message(), self.message());
        let seat = self.rng.choice(&mut self.open)?;
        let mut chat = seat.take().unwrap_or_else(|| {
            self.begun += 1;
            Chat { number: self.begun - 1, turns: 0, history: self.system_prompt.clone() }
        });
        chat.history.extend(question);
        let turn = Turn { chat: chat.number, prompt: chat.history.clone(), reply };
        chat.history.extend(&turn.reply);
        chat.turns += 1;
        *seat = Some(chat).filter(|chat| chat.turns < TURNS_PER_CHAT);
        Some(turn)
    }
}
