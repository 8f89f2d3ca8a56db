use tokenspeed_kernel::{Op, View, ViewMut};

#[derive(Op)]
#[op(family = "a", mode = "b", dtypes(fp32), shapes = [])]
struct NoReference<'a> {
    #[input(dims = [n])]
    x: View<'a>,
}

#[derive(Op)]
#[op(family = "a", mode = "b", dtypes(fp32), reference = reference, shapes_with = shapes)]
struct Unmarked<'a> {
    #[input(dims = [n])]
    x: View<'a>,
    eps: f32,
}

#[derive(Op)]
#[op(family = "a", mode = "b", dtypes(fp32), reference = reference, shapes_with = shapes)]
struct UnknownSize<'a> {
    #[input(dims = [n])]
    x: View<'a>,
    #[output(dims = [2 * m])]
    out: ViewMut<'a>,
}

#[derive(Op)]
#[op(family = "a", mode = "b", dtypes(fp32), reference = reference, shapes_with = shapes)]
struct NoTestValue<'a> {
    #[input(dims = [n])]
    x: View<'a>,
    #[option]
    factor: f32,
}

#[derive(Op)]
#[op(family = "a", mode = "b", dtypes(fp32), reference = reference, shapes_with = shapes)]
struct Misspelt<'a> {
    #[input(dims = [n], stride)]
    x: View<'a>,
}

fn main() {}
