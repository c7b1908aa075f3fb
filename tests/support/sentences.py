"""Tiny random sentence encoders, saved by sentence-transformers itself."""

from tokenizers import processors as framing

from .zoo import make_backbone, make_tokenizer


def save_encoder(name, folder, **settings):
    """A plain encoder, whose tokenizer puts a token on each side of a text."""
    tokenizer = make_tokenizer(cls_token="<s>", sep_token="</s>", model_input_names=["input_ids", "attention_mask"])
    frame = [("<s>", tokenizer.cls_token_id), ("</s>", tokenizer.sep_token_id)]
    tokenizer.backend_tokenizer.post_processor = framing.TemplateProcessing("<s> $A </s>", special_tokens=frame)
    make_backbone(name, **settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_sentence_encoder(folder, name="bert", pooling="mean", after=(), include_prompt=True, text=None, **options):
    from sentence_transformers import SentenceTransformer, models

    words = models.Transformer(save_encoder(name, folder / "plain"), **(text or {}))
    model = SentenceTransformer(modules=[words, models.Pooling(32, pooling, include_prompt), *after], **options)
    model.save(str(folder / "encoder"), create_model_card=False)
    return str(folder / "encoder"), model.eval()
