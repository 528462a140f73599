//! Runs any [`Machine`] as an actix actor.
//!
//! actix neither restarts an actor that panics nor tells anyone, and the bound on its mailbox is nominal. So the shell
//! catches panics itself, and what can pile up in a mailbox is bounded where requests are admitted.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use actix::dev::channel::{self, AddressReceiver};
use actix::{Actor, ActorContext, Addr, Context, Handler};
use jumar_devices::panic_text;

use crate::Machine;

/// What a shell needs of the engine around it.
pub trait Host: 'static {
    /// The moment from which [`Time`](crate::Time) is counted.
    fn epoch(&self) -> Instant;

    /// The actor has handled a message, effects included, during `span`.
    fn handled(&self, span: Range<Instant>);

    /// The actor has panicked, and handles nothing more.
    fn panicked(&self, message: &str);
}

/// A machine that a shell can run.
pub trait Hosted: Machine<Message: Send + 'static, Effect: Unpin> + Unpin + 'static {}

impl<M: Machine<Message: Send + 'static, Effect: Unpin> + Unpin + 'static> Hosted for M {}

/// Where to send an actor's messages, from any thread.
pub struct Address<M: Hosted>(Addr<Shell<M>>);

/// The other end of an [`Address`]. Messages wait in it until the actor is started.
pub struct Mailbox<M: Hosted>(AddressReceiver<Shell<M>>);

/// A new address. Actors that write to one another get theirs first, and are started afterwards.
pub fn address<M: Hosted>() -> (Address<M>, Mailbox<M>) {
    let (sender, receiver) = channel::channel(0);
    (Address(Addr::new(sender)), Mailbox(receiver))
}

impl<M: Hosted> Address<M> {
    /// Never blocks. A message to an actor that has stopped is dropped.
    pub fn send(&self, message: M::Message) {
        self.0.do_send(Letter(message));
    }
}

impl<M: Hosted> Clone for Address<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Hosted> Mailbox<M> {
    /// Starts `machine` on the current arbiter, with `perform` to carry out its effects.
    pub fn start(self, machine: M, host: impl Host, perform: impl FnMut(M::Effect) + 'static) {
        let shell = Shell { machine, effects: Vec::new(), perform: Box::new(perform), host: Box::new(host) };
        Context::with_receiver(self.0).run(shell);
    }
}

struct Shell<M: Machine> {
    machine: M,
    effects: Vec<M::Effect>,
    perform: Box<dyn FnMut(M::Effect)>,
    host: Box<dyn Host>,
}

struct Letter<T>(T);

impl<T> actix::Message for Letter<T> {
    type Result = ();
}

impl<M: Hosted> Actor for Shell<M> {
    type Context = Context<Self>;
}

impl<M: Hosted> Handler<Letter<M::Message>> for Shell<M> {
    type Result = ();

    fn handle(&mut self, Letter(message): Letter<M::Message>, context: &mut Context<Self>) {
        let start = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.machine.handle(message, start - self.host.epoch(), &mut self.effects);
            for effect in self.effects.drain(..) {
                (self.perform)(effect);
            }
        }));
        match outcome {
            Ok(()) => self.host.handled(start..Instant::now()),
            Err(panic) => {
                self.host.panicked(panic_text(&*panic));
                context.terminate();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Time;

    struct Halver;

    impl Machine for Halver {
        type Message = u32;
        type Effect = u32;

        fn handle(&mut self, number: u32, _: Time, effects: &mut Vec<u32>) {
            assert!(number.is_multiple_of(2), "{number} is odd");
            effects.push(number / 2);
        }
    }

    struct Witness(Instant, flume::Sender<String>);

    impl Host for Witness {
        fn epoch(&self) -> Instant {
            self.0
        }
        fn handled(&self, _: Range<Instant>) {}
        fn panicked(&self, message: &str) {
            self.1.send(message.to_owned()).unwrap();
        }
    }

    #[test]
    fn a_panic_is_reported_and_ends_the_actor() {
        let (sender, heard) = flume::unbounded();
        let (address, mailbox) = address::<Halver>();
        for number in [8, 3, 6] {
            address.send(number);
        }
        let heard = actix::System::new().block_on(async move {
            mailbox
                .start(Halver, Witness(Instant::now(), sender.clone()), move |n| sender.send(n.to_string()).unwrap());
            let mut all = Vec::new();
            while let Ok(text) = heard.recv_async().await {
                all.push(text);
            }
            all
        });
        assert_eq!(heard, ["4", "3 is odd"]);
    }
}
