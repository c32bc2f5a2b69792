"""Migration of the structure of older model files to the current format."""

from typing import Any

# Formats 1 and 2 tag each object with its class name at the time. By that name: the type tag, and the renamed fields.
_FORMAT_2_TYPES: dict[str, tuple[str, dict[str, str]]] = {
    "Amounts": (
        "tasks.marginal_density",
        {"repeated": "repeated_values", "others": "repeat_counts", "count": "cell_count", "novelty": "concentration"},
    ),
    "Architecture": ("engine.architecture", {"featurizer": "input_encoder"}),
    "Backbone": ("vision.backbone", {}),
    "BarDrawing": ("images.bar_drawing", {"count": "feature_count", "rows": "bar_row_count"}),
    "Bell": (
        "engine.student_t_head",
        {"mean": "mean_combiner", "seats": "expert_names", "slopes": "scale_coefficients"},
    ),
    "BitDrawing": ("images.bit_drawing", {"count": "feature_count", "cells": "cell_indices"}),
    "BlankJudge": ("tasks.blank_classifier", {}),
    "Blend": (
        "engine.combiner",
        {"values": "value_pool", "emptiness": "empty_pool", "bell": "student_head", "plain": "gaussian_std_factor"},
    ),
    "CategoryColumn": ("columns.category_column", {"size": "level_count"}),
    "Checker": (
        "tasks.verifier",
        {"screen": "univariate_filter", "gaps": "gap_counts", "rows": "row_count", "hands": "column_groups"},
    ),
    "Column": ("columns.column", {"size": "level_count"}),
    "DateColumn": (
        "columns.date_column",
        {"size": "level_count", "form": "cell_type", "zone": "timezone", "local_days": "is_local_date"},
    ),
    "DateNotation": ("columns.date_notation", {}),
    "DifferenceDrawing": ("images.difference_drawing", {"count": "feature_count", "cells": "cell_indices"}),
    "Doubt": (
        "engine.parameter_uncertainty",
        {"centre": "posterior_mean", "root": "posterior_cholesky", "count": "row_count"},
    ),
    "DurationColumn": ("columns.duration_column", {"size": "level_count", "form": "cell_type"}),
    "EmptinessTrees": ("tasks.emptiness_trees", {"typical": "medians", "text": "model_text"}),
    "EmptyCondition": ("engine.empty_condition", {}),
    "EmptyIfRule": (
        "engine.empty_if_rule",
        {
            "held": "support_count",
            "checked": "tested_count",
            "empty_elsewhere": "unmet_empty_count",
            "elsewhere": "unmet_count",
            "converse": "has_converse",
            "when_empty": "value_if_empty",
            "when_filled": "value_if_filled",
        },
    ),
    "Engine": (
        "engine.engine",
        {
            "grids": "binnings",
            "first": "first_stage",
            "completion": "completion_combiners",
            "second": "second_stage",
            "blends": "combiners",
            "doubts": "uncertainties",
            "drawing": "is_sampling",
        },
    ),
    "Features": (
        "vision.preprocessor",
        {"judge": "blank_classifier", "sources": "column_indices", "shows": "feature_codes"},
    ),
    "Featurizer": ("engine.network_input_encoder", {"usual": "offset"}),
    "Forest": ("engine.forest_expert", {"tested": "split_features", "cuts": "thresholds"}),
    "FormulaFactor": ("engine.formula_factor", {}),
    "FormulaRule": ("engine.formula_rule", {"held": "support_count", "checked": "tested_count"}),
    "FormulaTerm": ("engine.formula_term", {}),
    "Grid": ("engine.binning", {"empty_share": "empty_fraction", "count": "value_count"}),
    "ImageNetwork": ("vision.image_network", {"reader": "extractor", "typical": "mean_features"}),
    "Labelled": ("estimators.label_model", {}),
    "LayeredHead": ("vision.mlp_head", {}),
    "Learned": (
        "tasks.fitted_state",
        {"judge": "blank_classifier", "rows": "row_count", "checker": "verifier", "settings": "config"},
    ),
    "LevelGrid": (
        "engine.category_binning",
        {"empty_share": "empty_fraction", "count": "value_count", "shares": "level_frequencies"},
    ),
    "Logistic": ("engine.logistic_expert", {"waves": "frequencies"}),
    "LookupEntries": ("engine.lookup_entries", {"agreeing": "support_counts", "seen": "key_counts"}),
    "LookupRule": ("engine.lookup_rule", {"held": "support_count", "checked": "tested_count"}),
    "MeanBlend": ("engine.mean_combiner", {"seats": "expert_names", "trust": "std_coefficients", "gain": "shrinkage"}),
    "MemberForest": ("vision.forest_meta_learner", {"learned": "seen_classes"}),
    "MemberLogistic": (
        "vision.logistic_meta_learner",
        {"slopes": "coefficients", "shares": "class_priors", "learned": "seen_classes"},
    ),
    "MemberVote": ("vision.voting_meta_learner", {}),
    "MemberWeights": ("vision.log_linear_meta_learner", {"shares": "class_priors"}),
    "Mixture": ("engine.mixture_expert", {"answers": "targets", "sizes": "bin_counts", "warp": "transform"}),
    "NetworkExpert": ("engine.network_expert", {}),
    "NumberColumn": ("columns.number_column", {"size": "level_count", "form": "cell_type", "whole": "is_integer"}),
    "NumberGrid": (
        "engine.numeric_binning",
        {"empty_share": "empty_fraction", "count": "value_count", "atoms": "point_masses", "centre": "center"},
    ),
    "NumberNotation": ("columns.number_notation", {}),
    "NumericTable": ("estimators.numeric_encoder", {"grids": "binnings"}),
    "Pattern": ("tasks.code_pattern", {"rare": "rare_shapes", "held": "support_count", "checked": "tested_count"}),
    "PixelDrawing": ("images.pixel_drawing", {"count": "feature_count", "cells": "cell_indices"}),
    "Pool": ("engine.log_linear_pool", {"seats": "expert_names"}),
    "Reader": ("vision.feature_extractor", {"cells": "pool_grid", "line": "scanline"}),
    "Rules": ("engine.rule_set", {"sizes": "level_counts", "tight": "max_tolerances"}),
    "SavedClassifier": ("estimators.saved_classifier", {"named": "has_feature_names"}),
    "SavedEncoder": ("vision.saved_encoder", {"named": "has_feature_names"}),
    "SavedImageClassifier": ("vision.saved_image_classifier", {"rows": "row_count", "named": "has_feature_names"}),
    "SavedStack": ("vision.saved_stack", {"final": "meta_learner", "rows": "row_count", "named": "has_feature_names"}),
    "SavedTrees": ("estimators.saved_trees", {"numbers": "numeric_encoder", "named": "has_feature_names"}),
    "Schema": ("columns.schema", {}),
    "Score": ("engine.column_score", {}),
    "Screen": (
        "tasks.univariate_filter",
        {"amounts": "marginals", "seldom_blank": "rarely_blank", "wordings": "text_models"},
    ),
    "Trees": ("engine.boosted_tree_expert", {"rate": "learning_rate", "text": "model_text"}),
    "Vocabulary": ("tasks.vocabulary", {}),
    "Warp": ("engine.numeric_transform", {"centre": "center"}),
    "WaveHead": ("vision.fourier_head", {"pitches": "frequencies", "shifts": "biases"}),
    "Wording": (
        "tasks.text_error_model",
        {"fillers": "placeholder_count", "count": "text_count", "genuine": "genuine_texts"},
    ),
}


def migrate_structure(structure: Any, format_version: int) -> Any:
    """Return the JSON `structure` of a file of `format_version` as the current format writes it.

    A field that was added later needs no step here, as its default gives the older behaviour.
    """
    return _migrate_class_names(structure) if format_version < 3 else structure


def _migrate_class_names(item: Any) -> Any:
    if isinstance(item, list):
        return [_migrate_class_names(part) for part in item]
    if not isinstance(item, dict):
        return item
    [(name, content)] = item.items()
    if not isinstance(content, dict):  # an array, a text, a tuple or a dict
        return {name: _migrate_class_names(content)}
    if name == "Learned" and (settings := content.get("settings")):  # a dict, now a `ModelConfig`
        content = content | {"settings": {"config.model_config": dict(settings["dict"])}}
    tag, renamed_fields = _FORMAT_2_TYPES.get(name, (name, {}))
    return {tag: {renamed_fields.get(field, field): _migrate_class_names(value) for field, value in content.items()}}
