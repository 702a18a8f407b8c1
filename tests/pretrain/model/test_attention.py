import torch

from launcher.pretrain.model.attention import AttentionKernels, Documents, varlen_attention


def test_attention_by_document_has_the_gradients_of_a_masked_row():
    torch.manual_seed(0)
    lengths = torch.tensor([300, 300, 5, 128, 1100])
    tensors = [torch.randn(1, 2, lengths.sum(), 8, requires_grad=True) for _ in range(3)]
    document = torch.arange(len(lengths)).repeat_interleave(lengths)
    mask = (document == document.unsqueeze(1)).tril()
    plain = torch.nn.functional.scaled_dot_product_attention(*tensors, mask).transpose(1, 2)
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    ours = varlen_attention(None, *tensors, documents=Documents(bounds, bounds, 2048, AttentionKernels(cpu=True)))[0]
    results = [[output, *torch.autograd.grad(output.square().sum(), tensors)] for output in (ours, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
