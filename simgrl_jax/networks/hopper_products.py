"""Pallas kernels for narrow 3 x 3 convolutions in bfloat16, on the tensor cores of NVIDIA's Hopper GPUs.

The layout is [group, x * 8 + sample, y, channel]: one matrix per group of 8 samples. An increment of x is 8 matrix rows
and an increment of y is a block of columns. Both align with the shared-memory tiles, so every tap of a convolution is a
slice of one copy of its input. The tensor memory accelerator (TMA) fills out-of-bounds reads with zeros and discards
out-of-bounds writes, which implements padding and partial tiles at no cost.

A line is the block of columns with one value of y. A strip is `STRIP_ROWS` consecutive matrix rows.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from simgrl_jax.networks.convolution.kernels import Gate, apply_gate

# Untyped, because its annotations differ between the releases of JAX that run these kernels.
plgpu: Any = importlib.import_module("jax.experimental.pallas.mosaic_gpu")

GROUP_SIZE = 8  # samples per matrix
STRIP_ROWS = 64  # rows of one tensor-core matrix multiplication (WGMMA): 8 pixels of a group
HALO_ROWS = 2 * GROUP_SIZE  # additional input rows that a strip's taps read

PIPELINE_STAGES = 3  # line pairs in flight per thread block of `convolve`
RESIDENT_BLOCKS = 2  # thread blocks of `convolve` per multiprocessor, limited by shared memory
CHUNK_LINES = 6  # lines per step of `compute_layer_gradient`; must be a multiple of 3
CHUNK_PIPELINE_STAGES = 2  # chunks in flight per thread block of `compute_layer_gradient`

Ref = Any
_COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


def _make_smem_transforms(*channel_counts: int) -> tuple[Any, ...]:
    """Returns the shared-memory tiling and swizzle. The tile width must divide all `channel_counts`."""
    width = 16 if any(count % 32 for count in channel_counts) else 32
    return plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)


@functools.partial(jax.jit, static_argnames=("padding", "gate", "multiprocessor_count"))
def convolve(
    x: jax.Array, kernel: jax.Array, epilogue_input: jax.Array, *, padding: int, gate: Gate, multiprocessor_count: int
) -> jax.Array:
    """Convolves `x` with a [3, 3, in_channels, out_channels] `kernel`, with a fused bias, ReLU or gate epilogue.

    A thread block iterates over a strip, two lines per step. Each line is multiplied once, by the concatenation of the
    kernel's three rows. The loop carries the partial sums of the next two output lines.

    Args:
        epilogue_input: If `padding` is 0, the [out_channels] bias; a `gate` other than "none" then applies a ReLU to
            the output. Otherwise, the activations that `apply_gate` receives.
        multiprocessor_count: The number of streaming multiprocessors of the device.
    """
    group_count, row_count, line_count, in_channels = x.shape
    out_channels, size_change = kernel.shape[-1], 2 * padding - 2
    output_shape = group_count, row_count + size_change * GROUP_SIZE, line_count + size_change, out_channels
    strip_count, pair_count = pl.cdiv(output_shape[1], STRIP_ROWS), pl.cdiv(output_shape[2], 2)
    # Each strip is split into the maximum number of segments for which all thread blocks are resident concurrently.
    max_segment_count = RESIDENT_BLOCKS * multiprocessor_count // (group_count * strip_count)
    step_count = pl.cdiv(pair_count, max(1, min(pair_count // 2, max_segment_count)))
    stage_count, is_gated = min(PIPELINE_STAGES, step_count + 1), padding > 0 and gate != "none"
    make_smem = functools.partial(
        plgpu.SMEM, dtype=x.dtype, transforms=_make_smem_transforms(in_channels, out_channels)
    )

    def kernel_body(x_ref: Ref, kernel_ref: Ref, epilogue_ref: Ref, y_ref: Ref, *scratch: Ref) -> None:
        x_smem, kernel_smem, y_smem, epilogue_smem, input_barriers, kernel_barrier = scratch
        group = lax.axis_index("group")
        row = lax.axis_index("strip") * STRIP_ROWS
        first_pair = lax.axis_index("segment") * step_count

        def get_output_window(step: jax.Array | int, ref: Ref) -> Ref:
            # Step 0 completes no output line, so its window is out of bounds, where writes are discarded.
            pair = jnp.where(step == 0, pair_count, first_pair + step - 1)
            return ref.at[group, pl.ds(row, STRIP_ROWS), pl.ds(pair * 2 * out_channels, 2 * out_channels)]

        def prefetch_inputs(step: jax.Array | int, slot: jax.Array | int) -> None:
            columns = pl.ds((2 * (first_pair + step) - padding) * in_channels, 2 * in_channels)
            window = x_ref.at[group, pl.ds(row - padding * GROUP_SIZE, STRIP_ROWS + HALO_ROWS), columns]
            plgpu.copy_gmem_to_smem(window, x_smem.at[slot], input_barriers.at[slot], oob_mode=plgpu.OOBFillMode.ZEROS)
            if is_gated:
                plgpu.copy_gmem_to_smem(
                    get_output_window(step, epilogue_ref), epilogue_smem.at[slot], input_barriers.at[slot]
                )

        plgpu.copy_gmem_to_smem(kernel_ref, kernel_smem, kernel_barrier)
        for step in range(stage_count):
            prefetch_inputs(step, step)
        bias = zeros = plgpu.layout_cast(jnp.zeros((STRIP_ROWS, out_channels)), plgpu.Layout.WGMMA)
        if not padding:
            bias = plgpu.load(epilogue_ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
            bias = lax.broadcast_in_dim(bias, (STRIP_ROWS, out_channels), (1,))
        plgpu.barrier_wait(kernel_barrier)

        def multiply_line(slot: jax.Array, line: int, sums: Ref) -> jax.Array:
            for dx in range(3):
                taps = x_smem.at[slot, pl.ds(dx * GROUP_SIZE, STRIP_ROWS), pl.ds(line * in_channels, in_channels)]
                plgpu.wgmma(sums, taps, kernel_smem.at[pl.ds(dx * in_channels, in_channels)])
            return sums[...]

        def run_step(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            first_partial, second_partial = carry
            slot, y_slot = lax.rem(step, stage_count), lax.rem(step, 2)
            plgpu.barrier_wait(input_barriers.at[slot])
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            for line in range(2):
                sums = pl.run_scoped(
                    functools.partial(multiply_line, slot, line), plgpu.ACC((STRIP_ROWS, 3 * out_channels))
                )
                top, middle, bottom = (sums[:, dy * out_channels : (dy + 1) * out_channels] for dy in range(3))
                y, first_partial, second_partial = first_partial + bottom, second_partial + middle, bias + top
                columns = pl.ds(line * out_channels, out_channels)
                if is_gated:
                    y = apply_gate(y, epilogue_smem[slot, :, columns].astype(jnp.float32), gate)
                elif gate != "none":
                    y = jnp.maximum(y, 0)
                y_smem[y_slot, :, columns] = y.astype(x.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(y_smem.at[y_slot], get_output_window(step, y_ref))
            pl.when(step + stage_count <= step_count)(lambda: prefetch_inputs(step + stage_count, slot))
            return first_partial, second_partial

        lax.fori_loop(0, step_count + 1, run_step, (zeros, zeros))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    launch_kernel = plgpu.kernel(
        kernel_body,
        out_type=jax.ShapeDtypeStruct((*output_shape[:2], output_shape[2] * out_channels), x.dtype),
        scratch_types=[
            make_smem((stage_count, STRIP_ROWS + HALO_ROWS, 2 * in_channels)),
            make_smem((3 * in_channels, 3 * out_channels)),
            make_smem((2, STRIP_ROWS, 2 * out_channels)),
            make_smem((stage_count, STRIP_ROWS, 2 * out_channels)) if is_gated else None,
            plgpu.Barrier(num_arrivals=1 + is_gated, num_barriers=stage_count),
            plgpu.Barrier(),
        ],
        grid=(group_count, strip_count, pl.cdiv(pair_count, step_count)),
        grid_names=("group", "strip", "segment"),
        compiler_params=_COMPILER_PARAMS,
    )
    kernel_matrix = kernel.transpose(1, 2, 0, 3).reshape(3 * in_channels, 3 * out_channels).astype(x.dtype)
    y = launch_kernel(
        lax.collapse(x, 2), kernel_matrix, lax.collapse(epilogue_input, 2) if is_gated else epilogue_input
    )
    return y.reshape(output_shape)


@functools.partial(jax.jit, static_argnames="multiprocessor_count")
def compute_layer_gradient(
    x: jax.Array, gradient: jax.Array, *, multiprocessor_count: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 gradients of an unpadded layer's [3, 3, in_channels, out_channels] kernel and of its bias.

    Each multiprocessor sums over its partition of the pixels, with one warpgroup per kernel column.
    """
    in_channels, (group_count, row_count, line_count, out_channels) = x.shape[-1], gradient.shape
    # Each line of `gradient` is multiplied by three lines of `x`, whose channels are rounded up to WGMMA's 64 rows.
    accumulator_rows = pl.cdiv(3 * in_channels, 64) * 64
    strip_count, chunk_count = pl.cdiv(row_count, STRIP_ROWS), pl.cdiv(line_count, CHUNK_LINES)
    step_count = pl.cdiv(group_count * strip_count * chunk_count, multiprocessor_count)
    block_count = pl.cdiv(group_count * strip_count * chunk_count, step_count)

    def kernel_body(x_ref: Ref, gradient_ref: Ref, sums_ref: Ref) -> None:
        block, dx = lax.axis_index("block"), lax.axis_index("warpgroup")

        def make_block_spec(channel_count: int, window_rows: int, window_columns: int) -> Any:
            def get_window_start(step: jax.Array) -> tuple[jax.Array, ...]:
                # Steps past the last group read zeros.
                chunk_index = block * step_count + step
                strip = lax.div(chunk_index, chunk_count)
                return (
                    lax.div(strip, strip_count),
                    lax.rem(strip, strip_count) * STRIP_ROWS,
                    lax.rem(chunk_index, chunk_count) * CHUNK_LINES * channel_count,
                )

            return plgpu.BlockSpec(
                (None, pl.Element(window_rows), pl.Element(window_columns)),
                get_window_start,
                transforms=_make_smem_transforms(in_channels, out_channels),
                oob_fill_mode=plgpu.OOBFillMode.ZEROS,
            )

        def accumulate_chunk(
            _: Any, x_smem: Ref, gradient_smem: Ref, carry: tuple[Ref, jax.Array]
        ) -> tuple[Ref, jax.Array]:
            sums, bias = carry
            for line in range(CHUNK_LINES):
                taps = x_smem.at[pl.ds(dx * GROUP_SIZE, STRIP_ROWS), pl.ds(line * in_channels, accumulator_rows)]
                plgpu.wgmma(sums, taps.transpose((1, 0)), gradient_smem.at[:, pl.ds(line * out_channels, out_channels)])
            for line in range(0, CHUNK_LINES, 3):
                bias += gradient_smem[:, pl.ds((line + dx) * out_channels, out_channels)].astype(jnp.float32)
            plgpu.wgmma_wait(0)
            return sums, bias

        def run_compute_warpgroup(pipeline: Callable[..., Any]) -> None:
            def run_with_accumulator(sums: Ref) -> None:
                _, bias = pipeline((sums, plgpu.layout_cast(jnp.zeros((STRIP_ROWS, out_channels)), plgpu.Layout.WGMMA)))
                sums_ref[block, dx, :accumulator_rows] = sums[...]
                sums_ref[block, dx, accumulator_rows:] = bias

            pl.run_scoped(run_with_accumulator, plgpu.ACC((accumulator_rows, out_channels)))

        plgpu.emit_pipeline_warp_specialized(
            accumulate_chunk,
            grid=(step_count,),
            in_specs=[
                make_block_spec(
                    in_channels, STRIP_ROWS + HALO_ROWS, (CHUNK_LINES - 1) * in_channels + accumulator_rows
                ),
                make_block_spec(out_channels, STRIP_ROWS, CHUNK_LINES * out_channels),
            ],
            num_compute_wgs=3,
            wg_axis="warpgroup",
            memory_registers=40,
            max_concurrent_steps=CHUNK_PIPELINE_STAGES,
            compute_context=run_compute_warpgroup,
        )(x_ref, gradient_ref)

    launch_kernel = plgpu.kernel(
        kernel_body,
        out_type=jax.ShapeDtypeStruct((block_count, 3, accumulator_rows + STRIP_ROWS, out_channels), jnp.float32),
        grid=(block_count,),
        grid_names=("block",),
        num_threads=4,
        thread_name="warpgroup",
        compiler_params=_COMPILER_PARAMS,
    )
    sums = launch_kernel(lax.collapse(x, 2), lax.collapse(gradient, 2)).sum(axis=0)
    kernel_gradient = sums[:, : 3 * in_channels].reshape(3, 3, in_channels, out_channels).swapaxes(0, 1)
    return kernel_gradient, sums[:, accumulator_rows:].sum(axis=(0, 1))
