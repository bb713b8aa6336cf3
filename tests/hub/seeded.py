"""Tiny models of transformers' own classes, with seeded weights, saved as the Hub holds them."""

import torch
import transformers as hf

NAMES = dict(enumerate(["sky", "cup", "person", "table", "cat"]))
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT = _SIZES | {"intermediate_size": 64, "image_size": 64, "patch_size": 8}
_RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32, 32, 48], "depths": [1, 1, 1, 1]}
_CROP = {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}}
_SQUARE = {"size": {"height": 64, "width": 64}}
_SHORTEST = {"size": {"shortest_edge": 96, "longest_edge": 160}}
_STAGES = ["stage1", "stage2", "stage3", "stage4"]
_DETR = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 12, "id2label": NAMES}


def _resnet(**more):
    config = hf.ResNetConfig(**_RESNET, **{"id2label": NAMES, **more})
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 64}, crop_pct=0.875)
    return hf.ResNetForImageClassification(config), processor


def _vit():
    config = hf.ViTConfig(**_VIT, id2label=NAMES, initializer_range=0.2)
    return hf.ViTForImageClassification(config), hf.ViTImageProcessorPil(**_SQUARE)


def _dinov2():
    config = hf.Dinov2Config(**_SIZES, image_size=96, patch_size=8, initializer_range=0.2)
    return hf.Dinov2Model(config), hf.BitImageProcessorPil(**_CROP)


def _clip():
    text = _SIZES | {"intermediate_size": 32, "vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1}
    config = hf.CLIPConfig(text_config=text, vision_config=_VIT, projection_dim=24)
    return hf.CLIPModel(config), hf.CLIPImageProcessorPil(**_CROP)


def _detr(kind="DetrForObjectDetection"):
    backbone = hf.ResNetConfig(**_RESNET, out_features=_STAGES)
    sizes = {"d_model": 128, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.2}
    config = hf.DetrConfig(backbone_config=backbone, **sizes, **_DETR)
    return getattr(hf, kind)(config), hf.DetrImageProcessorPil(**_SHORTEST)


def _panoptic():
    """Untrained queries all give one mask, unless their differences are magnified."""
    torch.manual_seed(2)
    model, processor = _detr("DetrForSegmentation")
    for name, weight in model.named_parameters():
        if any(part in name for part in ("query_position", "bbox_attention", "encoder_attn.v_")):
            weight.data *= 30
        elif "decoder" in name and "self_attn.o" in name:
            weight.data *= 0
        elif "class_labels_classifier.bias" in name:
            weight.data[-1] = -100
    return model, processor


def _segformer():
    sizes = {"hidden_sizes": [8, 16, 16, 32], "num_attention_heads": [1, 1, 2, 2]}
    config = hf.SegformerConfig(
        **sizes, depths=[1] * 4, decoder_hidden_size=16, id2label=NAMES, initializer_range=0.3
    )
    return hf.SegformerForSemanticSegmentation(config), hf.SegformerImageProcessorPil(**_SQUARE)


def _deeplab():
    config = hf.MobileNetV2Config(
        depth_multiplier=0.25, output_stride=8, id2label=NAMES, initializer_range=0.4
    )
    return hf.MobileNetV2ForSemanticSegmentation(config), hf.MobileNetV2ImageProcessorPil(**_CROP)


def _depth_anything():
    stages = {"out_indices": [1, 2], "reshape_hidden_states": False}
    config = hf.DepthAnythingConfig(
        backbone_config=hf.Dinov2Config(**_SIZES, **stages, image_size=56),
        **{"reassemble_hidden_size": 32, "neck_hidden_sizes": [8, 16], "fusion_hidden_size": 16},
        **{"reassemble_factors": [2, 1], "depth_estimation_type": "metric", "max_depth": 20},
        initializer_range=0.1,
    )
    size = {"height": 70, "width": 70}
    processor = hf.DPTImageProcessorPil(size=size, keep_aspect_ratio=True, ensure_multiple_of=14)
    return hf.DepthAnythingForDepthEstimation(config), processor


def _glpn():
    sizes = {"hidden_sizes": [8, 16, 16, 32], "num_attention_heads": [1, 1, 2, 2]}
    config = hf.GLPNConfig(**sizes, depths=[1] * 4, decoder_hidden_size=8, initializer_range=0.2)
    return hf.GLPNForDepthEstimation(config), hf.GLPNImageProcessorPil()


def _swin2sr():
    sizes = {"embed_dim": 16, "depths": [2], "num_heads": [2], "upsampler": "pixelshuffledirect"}
    config = hf.Swin2SRConfig(**sizes, upscale=2, initializer_range=0.08)
    return hf.Swin2SRForImageSuperResolution(config), hf.Swin2SRImageProcessorPil()


MAKERS = {
    "resnet": _resnet,
    "tags": lambda: _resnet(problem_type="multi_label_classification"),
    "rating": lambda: _resnet(problem_type="regression", id2label={0: "stars"}),
    "vit": _vit,
    "dinov2": _dinov2,
    "clip": _clip,
    "detr": _detr,
    "panoptic": _panoptic,
    "segformer": _segformer,
    "deeplab": _deeplab,
    "depth-anything": _depth_anything,
    "glpn": _glpn,
    "swin2sr": _swin2sr,
}


def save(name, folder, **options):
    torch.manual_seed(0)
    model, processor = MAKERS[name]()
    model.save_pretrained(folder / name, **options)
    processor.save_pretrained(folder / name)
    return folder / name
