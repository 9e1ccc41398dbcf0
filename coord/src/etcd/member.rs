//! A connection to one member, and the token that goes with its requests.

use std::sync::Arc;

use futures::{future, stream};
use geminga_shard::sync::Stop;
use prost::Message;
use tokio::sync::Mutex;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::{AsciiMetadataValue, MetadataValue};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::{Config, wire};

/// etcd tells these apart only by their text. With each, it has not acted on the request.
const NO_TOKEN: &str = "etcdserver: user name is empty";
const STALE_TOKEN: [&str; 3] = [
    NO_TOKEN,
    "etcdserver: invalid auth token",
    "etcdserver: revision of auth store is old",
];
const WRONG_PASSWORD: &str = "etcdserver: authentication failed";
const NOT_ROOT: &str = "etcdserver: permission denied";
const NO_USERS: &str = "etcdserver: authentication is not enabled";

type Token = Option<AsciiMetadataValue>;

#[derive(Clone)]
pub(super) struct Member {
    pub index: usize,
    pub given_up: Stop,
    channel: Channel,
    config: Arc<Config>,
    /// Held during a login, so that many refused requests cause one.
    token: Arc<Mutex<Token>>,
}

impl Member {
    pub async fn connect(
        index: usize,
        mut endpoint: Endpoint,
        config: Arc<Config>,
    ) -> Result<Self, Status> {
        let tls = config.tls(endpoint.uri().host().unwrap_or_default());
        if let Some(tls) = tls.map_err(unavailable)? {
            endpoint = endpoint.tls_config(tls).map_err(unavailable)?;
        }
        let member = Self {
            index,
            given_up: Stop::new(),
            channel: endpoint.connect().await.map_err(unavailable)?,
            config,
            token: Arc::default(),
        };
        // At once, or etcd would take the name in the certificate for the user.
        member.replace_token(&None).await?;
        Ok(member)
    }

    pub async fn ask<Q, A>(&self, method: &'static str, question: Q) -> Result<A, Status>
    where
        Q: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        self.with_token(|token| self.ask_once(method, request(question.clone(), token)))
            .await
    }

    /// Opens a two-way stream with `opening`, and returns the first answer and the rest. `accept`
    /// finds a refusal in that answer.
    pub async fn converse<Q, A>(
        &self,
        method: &'static str,
        opening: Q,
        accept: fn(&A) -> Result<(), Status>,
    ) -> Result<(A, Streaming<A>), Status>
    where
        Q: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        self.with_token(|token| {
            let request = request(stream::once(future::ready(opening.clone())), token);
            async move {
                let (mut grpc, path) = (self.ready().await?, PathAndQuery::from_static(method));
                let answers = grpc.streaming(request, path, ProstCodec::default());
                let mut answers: Streaming<A> = answers.await?.into_inner();
                match answers.message().await? {
                    Some(first) => accept(&first).map(|()| (first, answers)),
                    None => Err(Status::unavailable("the stream ended with no answer")),
                }
            }
        })
        .await
    }

    pub async fn status(self) -> Result<wire::MemberStatus, Status> {
        let asking = self.ask("/etcdserverpb.Maintenance/Status", wire::Nothing {});
        asking.await.map_err(|status| match status.message() {
            NOT_ROOT => Status::permission_denied(
                "it does not tell its version; before 3.6.12, only a user with the role root may ask",
            ),
            _ => status,
        })
    }

    /// A token ends with its time, and with any change to etcd's users or roles.
    async fn with_token<T, F>(&self, attempt: impl Fn(Token) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let is_stale = |status: &Status| STALE_TOKEN.iter().any(|it| status.message().contains(it));
        let token = self.token.lock().await.clone();
        match attempt(token.clone()).await {
            Err(status) if is_stale(&status) && self.config.user.is_some() => {}
            Err(status) if status.message().contains(NO_TOKEN) => {
                let remedy = "it wants a user; set etcd.user and etcd.password_file";
                return Err(Status::permission_denied(remedy));
            }
            outcome => return outcome,
        }
        match attempt(self.replace_token(&token).await?).await {
            Err(status) if is_stale(&status) => Err(Status::unavailable(status.message())),
            outcome => outcome,
        }
    }

    async fn replace_token(&self, stale: &Token) -> Result<Token, Status> {
        let mut token = self.token.lock().await;
        if *token == *stale {
            *token = self.log_in().await?;
        }
        Ok(token.clone())
    }

    async fn log_in(&self) -> Result<Token, Status> {
        let Some(login) = self.config.login().map_err(unavailable)? else {
            return Ok(None);
        };
        let asking = self.ask_once("/etcdserverpb.Auth/Authenticate", request(login, None));
        match asking.await {
            Ok(wire::Pass { token }) => {
                let mut token: AsciiMetadataValue = token.parse().map_err(unavailable)?;
                token.set_sensitive(true);
                Ok(Some(token))
            }
            // So nodes can be given their password before etcd asks for it.
            Err(status) if status.message().contains(NO_USERS) => {
                tracing::warn!("etcd.user is set, but etcd has authentication off");
                Ok(None)
            }
            Err(status) if status.message().contains(WRONG_PASSWORD) => {
                Err(Status::unauthenticated(
                    "it refuses etcd.user with the password in etcd.password_file",
                ))
            }
            Err(status) => Err(status),
        }
    }

    async fn ask_once<Q, A>(&self, method: &'static str, request: Request<Q>) -> Result<A, Status>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let (mut grpc, path) = (self.ready().await?, PathAndQuery::from_static(method));
        let answer = grpc.unary(request, path, ProstCodec::default());
        Ok(answer.await?.into_inner())
    }

    async fn ready(&self) -> Result<Grpc<Channel>, Status> {
        // A page is bounded by the rows that were asked for.
        let mut grpc = Grpc::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready().await.map_err(unavailable)?;
        Ok(grpc)
    }
}

/// Every request demands a leader.
fn request<T>(message: T, token: Token) -> Request<T> {
    let mut request = Request::new(message);
    let headers = request.metadata_mut();
    headers.insert("hasleader", MetadataValue::from_static("true"));
    if let Some(token) = token {
        headers.insert("token", token);
    }
    request
}

fn unavailable(error: impl std::error::Error) -> Status {
    Status::unavailable(root_cause(&error))
}

/// What went wrong. tonic's own message is often only "transport error".
pub(super) fn reason(status: &Status) -> String {
    std::error::Error::source(status).map_or_else(|| status.message().to_owned(), root_cause)
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
