"""Real work: a transformers model tuned over several cells on fresh has the very weights of the plain run."""

from ..support.cases import parse_case
from ..support.twins import run_case
from .comparison import notices_shown

CASE = parse_case(
    """
        # %% setup
        import hashlib, torch
        # %% isolate
        from transformers import GPT2Config, GPT2LMHeadModel, get_linear_schedule_with_warmup, set_seed
        set_seed(0)
        config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        model = GPT2LMHeadModel(config)
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
        schedule = get_linear_schedule_with_warmup(optimiser, 2, 20)
        loader = torch.utils.data.DataLoader(torch.randint(64, (16, 12)), batch_size=4, shuffle=True)
        def epoch():
            for batch in loader:
                out = model(batch, labels=batch)
                out.loss.backward()
                optimiser.step()
                schedule.step()
                optimiser.zero_grad()
            return out
        # %% isolate
        out = epoch()
        # %% probe
        epoch();
        # %% isolate
        model.transformer.h[0].requires_grad_(False)
        import transformers
        transformers.logging.disable_progress_bar()
        out = epoch()
        tokens = model.eval().generate(torch.tensor([[1, 2]]), max_new_tokens=4, do_sample=True, pad_token_id=0)
        # %% probe
        weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
        print(transformers.logging.is_progress_bar_enabled())
        print(hashlib.sha256(weights).hexdigest(), tokens, out.loss.item(), model.lm_head.weight is model.transformer.wte.weight)
        """
)


def test_same_weights(start_kernel):
    expected = run_case(start_kernel(load=False), CASE)[-1].stdout
    assert expected.endswith("True\n")
    results = run_case(start_kernel(), CASE, "%%isolate --backend fresh")
    assert [result.traceback for result in results if result.error] == []
    assert notices_shown(results) == []
    assert results[-1].stdout == expected
