//! The one kernel that the library lacks. With it, a graph's replays need nothing from the host.

use tokenspeed_kernel::{
    Device, Result, Tensor,
    cuda::{Launch, Module, embed_ptx},
    kernel,
};

static MODULE: Module = embed_ptx!("step", sm_80);

/// Where a sequence stands, on its device.
pub struct Progress {
    /// The position of the current token, and then the tokens so far.
    pub cursor: Tensor,
    /// What the last step chose.
    pub next: Tensor,
    /// The tokens that steps have taken, by position.
    pub tokens: Tensor,
}

/// Appends the chosen token to the sequence, and puts its embedding in `row`.
///
/// # Safety
/// `tokens` must have room, and `next` must be below the number of embeddings.
#[kernel(family = "embedding", mode = "lookup", dtype = row.dtype(), shape(hidden_size = row.len()))]
pub unsafe fn begin_step(
    device: &Device,
    embeddings: &Tensor,
    progress: &mut Progress,
    row: &mut Tensor,
) -> Result<()> {
    let Progress {
        cursor,
        next,
        tokens,
    } = progress;
    let Ok(stream) = device.stream() else {
        let (token, position) = (
            next.view().as_slice::<i32>()?[0],
            cursor.view().as_slice::<i32>()?[1],
        );
        tokens.view_mut().into_slice()?[position as usize] = token;
        cursor
            .view_mut()
            .into_slice()?
            .copy_from_slice(&[position, position + 1]);
        return row.write_bytes(&embedding(embeddings, token.max(0))?);
    };
    let [embeddings, next, to, cursor, tokens] =
        [embeddings, next, row, cursor, tokens].map(|tensor| tensor.cuda_address(device));
    let (function, words) = (
        MODULE.function(stream, "begin_step")?,
        (row.byte_len() / 4) as i32,
    );
    // SAFETY: the arguments match step.cu, and the caller vouches for the indices.
    unsafe {
        function.launch(
            stream,
            Launch::new(1, 1024),
            &[&embeddings?, &next?, &to?, &cursor?, &tokens?, &words],
        )
    }
}

/// The bytes of a token's embedding.
pub fn embedding(embeddings: &Tensor, token: i32) -> Result<Vec<u8>> {
    let mut bytes = vec![0; embeddings.byte_len() / embeddings.dims()[0]];
    embeddings
        .read_bytes(token as usize * bytes.len(), &mut bytes)
        .map(|()| bytes)
}
