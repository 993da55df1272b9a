"""Tells a row of BIRD's or Spider's files from anyone else's, so that it gets its benchmark's rule."""

from pathlib import Path

from rollmill.core.config.grading import Rule
from rollmill.tasks.files import Record

_BIRD_FIELDS = frozenset({"db_id", "question", "evidence", "SQL"})
_BIRD_DEV = frozenset(
    """
    california_schools card_games codebase_community debit_card_specializing european_football_2 financial
    formula_1 student_club superhero thrombosis_prediction toxicology
    """.split()  # noqa: SIM905
)
_SPIDER = frozenset(
    """
    academic activity_1 aircraft allergy_1 apartment_rentals architecture assets_maintenance baseball_1
    battle_death behavior_monitoring bike_1 body_builder book_2 browser_web candidate_poll car_1 chinook_1
    cinema city_record climbing club_1 coffee_shop college_1 college_2 college_3 company_1 company_employee
    company_office concert_singer county_public_safety course_teach cre_Doc_Control_Systems
    cre_Doc_Template_Mgt cre_Doc_Tracking_DB cre_Docs_and_Epenses cre_Drama_Workshop_Groups cre_Theme_park
    csu_1 culture_company customer_complaints customer_deliveries customers_and_addresses
    customers_and_invoices customers_and_products_contacts customers_campaigns_ecommerce
    customers_card_transactions debate decoration_competition department_management department_store device
    document_management dog_kennels dorm_1 driving_school e_government e_learning election
    election_representative employee_hire_evaluation entertainment_awards entrepreneur epinions_1 farm
    film_rank flight_1 flight_2 flight_4 flight_company formula_1 game_1 game_injury gas_company geo gymnast
    hospital_1 hr_1 icfp_1 imdb inn_1 insurance_and_eClaims insurance_fnol insurance_policies
    journal_committee loan_1 local_govt_and_lot local_govt_in_alabama local_govt_mdm machine_repair
    manufactory_1 manufacturer match_season medicine_enzyme_interaction mountain_photos movie_1 museum_visit
    music_1 music_2 music_4 musical network_1 network_2 news_report orchestra party_host party_people
    performance_attendance perpetrator pets_1 phone_1 phone_market pilot_record poker_player product_catalog
    products_for_hire products_gen_characteristics program_share protein_institute race_track railway
    real_estate_properties restaurant_1 restaurants riding_club roller_coaster sakila_1 scholar school_bus
    school_finance school_player scientist_1 ship_1 ship_mission shop_membership singer small_bank_1
    soccer_1 soccer_2 solvency_ii sports_competition station_weather store_1 store_product storm_record
    student_1 student_assessment student_transcripts_tracking swimming theme_gallery
    tracking_grants_for_research tracking_orders tracking_share_transactions tracking_software_problems
    train_station tvshow twitter_1 university_basketball voter_1 voter_2 wedding wine_1 workshop_paper
    world_1 wrestler wta_1 yelp
    """.split()  # noqa: SIM905
)


def rule_of_question(record: Record, db_path: str) -> Rule:
    """A copy that has lost some fields is known by one that is left, together with its database."""
    fields = record.by_key()
    if "querytoks" in fields or isinstance(fields.get("sql"), dict):
        return "spider"
    if record.fields.keys() >= _BIRD_FIELDS:
        return "bird"
    rule = rule_of_database(db_path)
    return rule if {"bird": "evidence", "spider": "query"}.get(rule) in fields else "standard"


def rule_of_database(db_path: str) -> Rule:
    """For a file of queries without questions. Both benchmarks have a formula_1."""
    name, described = Path(db_path).stem, Path(db_path).with_name("database_description")
    if name in _BIRD_DEV and (name not in _SPIDER or described.is_dir()):
        return "bird"
    return "spider" if name in _SPIDER else "standard"
